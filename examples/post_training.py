"""Post-training by group sampling, on a tiny language model.

Each prompt is answered several times, and the answers that beat their group's mean reward become
likelier. Prompts stay unpadded, beside their chats, until the model needs a dense batch.
"""

import torch
import torch.nn.functional as F
from torch import nn

import treetensor_cy as ttorch

VOCABULARY, PAD, END = 12, 0, 1
GROUP, MAX_ANSWER = 4, 5


class Problems(ttorch.Schema):
    chat: ttorch.Column
    prompt: ttorch.NestedTensor
    wanted: torch.Tensor


class Rollouts(Problems):
    answer: ttorch.NestedTensor
    reward: torch.Tensor
    advantage: torch.Tensor


class Model(nn.Module):
    """It sees the current token, and the mean of all so far."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, 16), nn.Linear(32, VOCABULARY)

    def forward(self, tokens, mask):
        present = self.embed(tokens) * mask[..., None]
        past = present.cumsum(1) / mask.cumsum(1).clamp(min=1)[..., None]
        return self.head(torch.cat([present, past], -1))


def new_row(number):
    """Made-up data: the model should repeat the word that the user says."""
    word = 2 + number % (VOCABULARY - 2)
    chat = [{"role": "system", "content": "Repeat."}] * (number % 2)
    chat += [{"role": "user", "content": f"word {word}"}]
    return {"chat": chat, "prompt": [word] * (1 + number % 7), "wanted": word}


@torch.no_grad()
def generate(model, prompts):
    """Padding on the left lets every row grow at the same end."""
    tokens, mask = prompts.to_padded(PAD, side="left")
    is_open = torch.ones(len(tokens), 1, dtype=torch.bool)
    for _ in range(MAX_ANSWER):
        chosen = model(tokens, mask)[:, -1].softmax(-1).multinomial(1)
        tokens, mask = torch.cat([tokens, chosen], 1), torch.cat([mask, is_open], 1)
        is_open = is_open & (chosen != END)
    return ttorch.NestedTensor.from_tensor_mask(tokens[:, -MAX_ANSWER:], mask[:, -MAX_ANSWER:])


def roll_out(model, rows):
    problems = ttorch.collate(rows, schema=Problems).repeat_interleave(GROUP, dim=0)
    answer = torch.cat([generate(model, part.prompt) for part in problems.chunk(2)])
    reward = (answer == problems.wanted[:, None]).float().mean(1)
    by_group = reward.view(-1, GROUP)
    advantage = (by_group - by_group.mean(1, keepdim=True)).flatten()
    return Rollouts(**problems, answer=answer, reward=reward, advantage=advantage)


def loss_of(model, batch):
    """Summed over the answers' tokens."""
    tokens = torch.cat([batch.prompt, batch.answer], 1)
    labels = torch.cat([torch.full_like(batch.prompt, -100), batch.answer], 1)
    text = ttorch.Tensor({"tokens": tokens[:, :-1], "labels": labels[:, 1:]})
    text, masks = text.to_padded({"tokens": PAD, "labels": -100}, side="left", multiple_of=8)
    losses = F.cross_entropy(model(text.tokens, masks.tokens).mT, text.labels, reduction="none")
    return (losses * batch.advantage[:, None]).sum()


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = Model()
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for step in range(61):
        batch = roll_out(model, [new_row(number) for number in torch.randint(999, (32,)).tolist()])
        optimizer.zero_grad()
        for part in batch.minibatches(32, shuffle=True):
            (loss_of(model, part) / batch.answer.lengths.sum()).backward()
        optimizer.step()
        if step % 20 == 0:
            best = batch[batch.reward.argmax()]
            said = best.chat[-1]["content"]
            print(
                f"step {step}: reward {batch.reward.mean():.2f} {said!r} -> {best.answer.tolist()}"
            )


if __name__ == "__main__":
    main()
