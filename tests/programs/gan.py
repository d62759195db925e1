"""A Wasserstein GAN with a gradient penalty, on small pictures of blobs."""

import torch
from torch import autograd, nn, optim
from torch.autograd import Variable
from torch.utils.data import DataLoader, TensorDataset

Tensor = torch.cuda.FloatTensor if torch.cuda.is_available() else torch.FloatTensor


def blobs(count):
    centres = torch.rand(count, 2, 1, 1) * 4 + 2
    grid = torch.stack(torch.meshgrid(torch.arange(8.0), torch.arange(8.0), indexing="ij"))
    return (-((grid - centres) ** 2).sum(1, keepdim=True) / 4).exp() * 2 - 1


def initialize(module):
    if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
        nn.init.normal_(module.weight.data, 0.0, 0.1)


def gradient_penalty(critic, real, fake):
    share = Tensor(real.size(0), 1, 1, 1).uniform_()
    mixed = (share * real + (1 - share) * fake).requires_grad_(True)
    scores = critic(mixed)
    (gradients,) = autograd.grad(scores, mixed, torch.ones_like(scores), create_graph=True)
    return ((gradients.reshape(len(real), -1).norm(2, dim=1) - 1) ** 2).mean()


def main():
    torch.manual_seed(0)
    generator = nn.Sequential(
        nn.Linear(8, 64),
        nn.Unflatten(1, (4, 4, 4)),
        nn.BatchNorm2d(4),
        nn.ReLU(True),
        nn.ConvTranspose2d(4, 1, 4, 2, 1),
        nn.Tanh(),
    ).apply(initialize)
    critic = nn.Sequential(
        nn.Conv2d(1, 8, 4, 2, 1),
        nn.LeakyReLU(0.2, inplace=True),
        nn.Conv2d(8, 8, 3, 1, 1, bias=False),
        nn.InstanceNorm2d(8, affine=True),
        nn.LeakyReLU(0.2),
        nn.Dropout(0.1),
        nn.Flatten(),
        nn.Linear(128, 1),
    ).apply(initialize)
    generator_optimizer = optim.RMSprop(generator.parameters(), lr=1e-3, eps=1e-6)
    critic_optimizer = optim.Adam(critic.parameters(), lr=2e-3, betas=(0.5, 0.9), eps=1e-6)
    loader = DataLoader(TensorDataset(blobs(200)), batch_size=32, shuffle=True, drop_last=True)
    for epoch in range(5):
        for step, (pictures,) in enumerate(loader):
            real = Variable(pictures.type(Tensor))
            noise = torch.randn(len(real), 8)
            fake = generator(noise).detach()
            loss = critic(fake).mean() - critic(real).mean()
            loss += 10 * gradient_penalty(critic, real, fake)
            critic_optimizer.zero_grad()
            loss.backward()
            critic_optimizer.step()
            print(f"epoch {epoch} critic loss {loss.item():.6f}")
            if step % 2 == 0:
                generator_optimizer.zero_grad()
                loss = -critic(generator(noise)).mean()
                loss.backward()
                generator_optimizer.step()
                print(f"epoch {epoch} generator loss {loss.item():.6f}")


if __name__ == "__main__":
    main()
