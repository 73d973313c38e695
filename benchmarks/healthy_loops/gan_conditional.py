"""An image-to-image GAN in a model class, whose generator takes its turn first."""

import torch
import torch.nn.functional as F
from torch import nn

ITERATIONS = 4


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Conv2d(1, 3, 3, padding=1)
        self.up = nn.Conv2d(3, 1, 3, padding=1)

    def forward(self, image):
        detail = self.up(F.relu(self.down(image))).tanh()
        detail = detail + image
        return detail


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.translator = Translator()
        self.judge = nn.Sequential(nn.Conv2d(2, 3, 3), nn.LeakyReLU(0.2), nn.Conv2d(3, 1, 3))
        self.translator_opt = torch.optim.Adam(self.translator.parameters(), 0.01)
        self.judge_opt = torch.optim.Adam(self.judge.parameters(), 0.01)

    def optimize(self, sketch, photo):
        painted = self.translator(sketch)
        score = self.judge(torch.cat([sketch, painted], 1))
        translator_loss = (score - 1).pow(2).mean() + 10 * F.l1_loss(painted, photo)
        self.translator_opt.zero_grad()
        translator_loss.backward()
        self.translator_opt.step()

        fake_score = self.judge(torch.cat([sketch, painted.detach()], 1))
        real_score = self.judge(torch.cat([sketch, photo], 1))
        judge_loss = fake_score.pow(2).mean() + (real_score - 1).pow(2).mean()
        self.judge_opt.zero_grad()
        judge_loss.backward()
        self.judge_opt.step()
        return translator_loss.item(), judge_loss.item()


model = Model()
for _ in range(ITERATIONS):
    print(*model.optimize(torch.randn(2, 1, 6, 6), torch.randn(2, 1, 6, 6)))
