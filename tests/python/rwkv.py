"""RWKV-6 and RWKV-7 in PyTorch, a token at a time, since transformers has neither."""

import json
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from safetensors.torch import save_file

VOCABULARY, WIDTH, HEADS, SIZE, HIDDEN, LAYERS = 131, 128, 2, 64, 96, 2


class Rwkv:
    """Draws each tensor when it is first used, under the name that checkpoints give it."""

    def __init__(self, model_type):
        torch.manual_seed(0)
        self.tensors, self.prefix = {}, ""
        self.config = dict(model_type=model_type, vocab_size=VOCABULARY, hidden_size=WIDTH)
        self.config |= dict(num_hidden_layers=LAYERS, intermediate_size=None)
        self.config["head_size" if model_type == "rwkv6" else "head_dim"] = SIZE
        self.run = self.sixth if model_type == "rwkv6" else self.seventh
        self.run(torch.tensor([0]))

    def __call__(self, tokens):
        return SimpleNamespace(logits=self.run(tokens[0])[None])

    def save_pretrained(self, folder):
        save_file(self.tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(self.config))

    def get(self, name, *shape, mean=0.0, deviation=0.3):
        drawn = mean + deviation * torch.randn(shape)
        return self.tensors.setdefault(self.prefix + name, drawn)

    def share(self, name):
        return self.get(name, 1, 1, WIDTH, mean=0.5)[0, 0]

    def linear(self, name, x, size=WIDTH):
        return x @ self.get(f"{name}.weight", size, x.shape[-1], deviation=x.shape[-1] ** -0.5).T

    def norm(self, name, x, groups=1, epsilon=1e-5):
        weight, bias = self.get(f"{name}.weight", WIDTH, mean=1.0), self.get(f"{name}.bias", WIDTH)
        return F.group_norm(x.flatten(1), groups, weight, bias, epsilon)

    def shifted(self, name, x):
        x = self.norm(name, x)
        return x, F.pad(x, (0, 0, 1, -1))

    def channels(self, name, x):
        return self.linear(f"{name}.value", self.linear(f"{name}.key", x, HIDDEN).relu().square())

    def sixth(self, tokens):
        self.prefix = "rwkv."
        x = self.norm("blocks.0.pre_ln", self.get("embeddings.weight", VOCABULARY, WIDTH)[tokens])
        for layer in range(LAYERS):
            self.prefix = f"rwkv.blocks.{layer}."
            x = x + self.sixth_attention(*self.shifted("ln1", x))
            now, before = self.shifted("ln2", x)
            k, r = (now.lerp(before, self.share(f"feed_forward.time_maa_{n}")) for n in "kr")
            gate = self.linear("feed_forward.receptance", r).sigmoid()
            x = x + gate * self.channels("feed_forward", k)
        self.prefix = ""
        return self.linear("head", self.norm("rwkv.ln_out", x), VOCABULARY)

    def sixth_attention(self, now, before):
        down = self.get("attention.time_maa_w1", WIDTH, 5 * 32, deviation=0.1)
        short = (now.lerp(before, self.share("attention.time_maa_x")) @ down).tanh()
        up = self.get("attention.time_maa_w2", 5, 32, WIDTH, deviation=0.1)
        w, k, v, r, g = (
            now.lerp(before, self.share(f"attention.time_maa_{name}") + part @ matrix)
            for name, part, matrix in zip("wkvrg", short.chunk(5, -1), up, strict=True)
        )
        w = (w @ self.get("attention.time_decay_w1", WIDTH, 64, deviation=0.1)).tanh()
        w = w @ self.get("attention.time_decay_w2", 64, WIDTH, deviation=0.1)
        w = (-(w + self.get("attention.time_decay", 1, 1, WIDTH, mean=-2.0)[0]).exp()).exp()
        k, v = self.linear("attention.key", k), self.linear("attention.value", v)
        r, g = self.linear("attention.receptance", r), self.linear("attention.gate", g)
        bonus = self.get("attention.time_faaaa", HEADS, SIZE)[..., None]
        state, results = torch.zeros(HEADS, SIZE, SIZE), []
        for w_t, k_t, v_t, r_t in columns(w, k, v, r):
            results.append(r_t.mT @ (state + bonus * k_t @ v_t.mT))
            state = w_t * state + k_t @ v_t.mT
        y = self.norm("attention.ln_x", torch.stack(results), HEADS, 64e-5)
        return self.linear("attention.output", y * F.silu(g))

    def seventh(self, tokens):
        self.prefix, values = "model.", []
        x = self.norm("layers.0.pre_norm", self.get("embeddings.weight", VOCABULARY, WIDTH)[tokens])
        for layer in range(LAYERS):
            self.prefix = f"model.layers.{layer}."
            x = x + self.seventh_attention(*self.shifted("attn_norm", x), values)
            now, before = self.shifted("ffn_norm", x)
            x = x + self.channels("ffn", now.lerp(before, self.get("ffn.x_k", WIDTH, mean=0.5)))
        self.prefix = ""
        return self.linear("lm_head", self.norm("model.norm", x), VOCABULARY)

    def low_rank(self, name, x, rank, activation=lambda x: x):
        name = f"attn.{name}_lora.lora"
        y = self.linear(f"{name}.2", activation(self.linear(f"{name}.0", x, rank)))
        return y if activation == torch.sigmoid else y + self.get(f"{name}.2.bias", WIDTH)

    def seventh_attention(self, now, before, values):
        x = {name: now.lerp(before, self.share(f"attn.x_{name}")) for name in "rwkvag"}
        r, k, v = (self.linear(f"attn.{name}_proj", x[name]) for name in "rkv")
        w = (-(-F.softplus(-self.low_rank("w", x["w"], 24, torch.tanh)) - 0.5).exp()).exp()
        a = self.low_rank("a", x["a"], 16).sigmoid()
        if values:
            v = v.lerp(values[0], self.low_rank("v", x["v"], 8).sigmoid())
        values.append(v)
        removed = k * self.get("attn.k_k", WIDTH, mean=1.0)
        k = k.lerp(k * a, self.get("attn.k_a", WIDTH, mean=1.0))
        bonus = self.get("attn.r_k", HEADS, SIZE)[..., None]
        state, results, own = torch.zeros(HEADS, SIZE, SIZE), [], []
        for w_t, k_t, v_t, r_t, a_t, removed_t in columns(w, k, v, r, a, removed):
            unit = F.normalize(removed_t, dim=1)
            state = state @ (w_t * torch.eye(SIZE) - unit @ (unit * a_t).mT) + v_t @ k_t.mT
            results.append(state @ r_t)
            own.append(v_t @ (r_t.mT @ (bonus * k_t)))
        y = self.norm("attn.g_norm", torch.stack(results), HEADS, 64e-5)
        y = y + torch.stack(own).flatten(1)
        return self.linear("attn.o_proj", y * self.low_rank("g", x["g"], 32, torch.sigmoid))


def columns(*tensors):
    """Each token's column vector for each head."""
    return zip(*(tensor.view(-1, HEADS, SIZE, 1) for tensor in tensors), strict=True)
