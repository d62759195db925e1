"""A convolutional classifier of noisy stripes, fed by two loader processes."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, random_split


class Stripes(Dataset):
    def __init__(self, count):
        self.labels = torch.randint(4, (count,))
        waves = torch.sin(torch.arange(16.0) * (self.labels[:, None] + 1) * 0.5)
        self.images = waves[:, None, None, :] + torch.randn(count, 3, 16, 16)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        image = self.images[index]
        if torch.rand(1) < 0.5:
            image = image.flip(1)
        return image + 0.1 * torch.randn_like(image), self.labels[index].item()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1, bias=False),
            nn.BatchNorm2d(8),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(2),
            nn.Conv2d(8, 16, 3, stride=2),
            nn.ReLU(),
            nn.Dropout2d(0.1),
            nn.AdaptiveAvgPool2d(2),
        )
        self.dropout = nn.Dropout(0.2)
        self.head = nn.Linear(64, 4)

    def forward(self, x):
        return F.log_softmax(self.head(self.dropout(torch.flatten(self.features(x), 1))), dim=1)


def main():
    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    train, test = random_split(Stripes(320), [0.8, 0.2])
    loader = DataLoader(train, batch_size=32, shuffle=True, num_workers=2)
    model = Net().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=1e-4)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.5)
    for epoch in range(4):
        model.train()
        for images, labels in loader:
            optimizer.zero_grad()
            loss = F.nll_loss(model(images.to(device)), labels.to(device))
            loss.backward()
            optimizer.step()
            print(f"epoch {epoch} loss {loss.item():.6f}")
        scheduler.step()
        model.eval()
        with torch.no_grad():
            for images, labels in DataLoader(test, batch_size=64):
                loss = F.nll_loss(model(images.to(device)), labels.to(device))
                print(f"epoch {epoch} test loss {loss:.6f}")


if __name__ == "__main__":
    main()
