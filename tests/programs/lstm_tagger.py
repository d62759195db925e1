"""A bidirectional LSTM that tags each word of packed sentences by the word before it."""

import random

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from torch.utils.data import DataLoader

WORDS, TAGS, IGNORED = 20, 3, -100


def sentence():
    words = [random.randrange(1, WORDS) for _ in range(random.randint(2, 12))]
    return torch.LongTensor(words), torch.LongTensor([0] + [word % TAGS for word in words[:-1]])


def collate(batch):
    words, tags = zip(*batch, strict=True)
    return (
        pad_sequence(words, batch_first=True),
        pad_sequence(tags, batch_first=True, padding_value=IGNORED),
        torch.tensor([len(each) for each in words]),
    )


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, 16, padding_idx=0)
        self.lstm = nn.LSTM(16, 24, num_layers=2, dropout=0.2, bidirectional=True, batch_first=True)
        self.dropout = nn.Dropout(0.1)
        self.head = nn.Linear(48, TAGS)

    def forward(self, words, lengths):
        embedded = self.dropout(self.embedding(words))
        packed = pack_padded_sequence(embedded, lengths, batch_first=True, enforce_sorted=False)
        states, _ = pad_packed_sequence(self.lstm(packed)[0], batch_first=True)
        return self.head(self.dropout(states))


def main():
    random.seed(0)
    torch.manual_seed(0)
    loader = DataLoader([sentence() for _ in range(192)], 24, shuffle=True, collate_fn=collate)
    model = Tagger()
    criterion = nn.CrossEntropyLoss(ignore_index=IGNORED)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for epoch in range(4):
        for words, tags, lengths in loader:
            model.zero_grad()
            loss = criterion(model(words, lengths).view(-1, TAGS), tags.view(-1))
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.25)
            optimizer.step()
            print(f"epoch {epoch} loss {loss.item():.6f}")


if __name__ == "__main__":
    main()
