"""Faulty and correct programs under each trainer, run in one process because the imports are dear.

`python trainers.py FRAMEWORK` prints what each gave, as JSON. Faulty lines end in a comment that names them.
"""

import contextlib
import dataclasses
import io
import json
import pickle
import sys
import tempfile

import torch
from torch import nn
from torch.utils.data import DataLoader

import gradsan


def attempt(train, callback=None, watch=False):
    """`train` takes a list of callbacks, and returns the model."""
    torch.manual_seed(0)
    result, shown = {"error": None}, io.StringIO()
    watcher = gradsan.watch() if watch else callback
    try:
        with contextlib.redirect_stderr(shown), watcher if watch else contextlib.nullcontext():
            model = train([callback] if callback else [])
        result["weights"] = [tensor.double().sum().item() for tensor in (*model.parameters(), torch.rand(1))]
    except RuntimeError as error:
        result["error"] = "\n".join([str(error), *getattr(error, "__notes__", ())])
    findings = [dataclasses.asdict(one) for one in (watcher.findings if watcher else ()) if one.severity != "advice"]
    return {**result, "findings": findings, "notes": watcher.notes if watcher else [], "shown": shown.getvalue()}


def lightning():
    import lightning as L
    import pytorch_lightning

    from gradsan.lightning import GradsanCallback

    class Automatic(L.LightningModule):
        def __init__(self, fault=None):
            super().__init__()
            self.fault, self.cell, self.head = fault, nn.GRUCell(3, 3), nn.Linear(3, 1)
            self.hidden, self.losses = torch.zeros(2, 3), []
            self.mix = nn.Parameter(torch.randn(3))
            self.shares = self.mix.softmax(0)  # stale

        def training_step(self, batch, index):
            late = self.fault == "late" and self.global_step >= 50
            hidden = self.hidden if self.fault == "carried" or late else self.hidden.detach()
            self.hidden = self.cell(batch, hidden)  # carried
            shares = self.shares if self.fault == "stale" else self.mix.softmax(0)
            loss = self.head(self.hidden * shares).square().mean()
            self.log("loss", loss, on_epoch=True)
            if self.fault == "leak":
                self.losses.append(loss)  # leak
            return loss

        def validation_step(self, batch, index):
            self.log("validation", self.head(self.cell(batch)).mean())

        def configure_optimizers(self):
            held = [self.mix, *self.cell.parameters()] if self.fault == "left out" else self.parameters()
            return torch.optim.Adam(held, lr=0.0 if self.fault == "rate zero" else 0.01)  # optimizer

    class Manual(L.LightningModule):
        def __init__(self, fault=None):
            super().__init__()
            self.automatic_optimization, self.fault = False, fault
            self.generator, self.critic = nn.Sequential(nn.Linear(3, 3), nn.Tanh()), nn.Linear(3, 1)

        def training_step(self, batch, index):
            for_generator, for_critic = self.optimizers()
            fake = self.generator(batch)  # shared
            shared = self.fault == "shared" and index == 2
            if self.fault != "stray":
                for_critic.zero_grad()
            self.manual_backward(self.critic(fake if shared else fake.detach()).mean() - self.critic(batch).mean())
            for_critic.step()
            if self.fault == "stray":
                for_critic.zero_grad()
            if self.fault != "uncleared":
                for_generator.zero_grad()
            self.manual_backward(-self.critic(fake).mean())  # stray
            for_generator.step()  # uncleared

        def configure_optimizers(self):
            return [torch.optim.SGD(part.parameters(), lr=0.1) for part in (self.generator, self.critic)]

    class Older(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.fault, self.cell, self.hidden = None, nn.GRUCell(3, 3), None

        def training_step(self, batch, index):
            self.hidden = self.cell(batch, self.hidden)  # older
            return self.hidden.sum()

        configure_optimizers = Automatic.configure_optimizers

    def fit(kind, *fault, package=L, max_epochs=2, **options):
        def train(callbacks):
            model, data = kind(*fault), DataLoader(torch.randn(16, 3), batch_size=2)
            quiet = dict.fromkeys(
                ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
            )
            trainer = package.Trainer(accelerator="cpu", max_epochs=max_epochs, callbacks=callbacks, **quiet, **options)
            trainer.fit(model, data, data if kind is Automatic else None)
            return model

        return train

    return {
        "plain": attempt(fit(Automatic, accumulate_grad_batches=2, gradient_clip_val=1.0)),
        "correct": attempt(fit(Automatic, accumulate_grad_batches=2, gradient_clip_val=1.0), GradsanCallback()),
        "carried": attempt(fit(Automatic, "carried"), GradsanCallback()),
        "accumulating": attempt(fit(Automatic, "carried", accumulate_grad_batches=2), GradsanCallback()),
        "late": attempt(fit(Automatic, "late", max_epochs=8), GradsanCallback()),
        "stale": attempt(fit(Automatic, "stale"), GradsanCallback()),
        "stale, no callback": attempt(fit(Automatic, "stale"), watch=True),
        "leak": attempt(fit(Automatic, "leak"), pickle.loads(pickle.dumps(GradsanCallback()))),
        "leak, watched twice": attempt(fit(Automatic, "leak"), GradsanCallback(), watch=True),
        "left out": attempt(fit(Automatic, "left out"), GradsanCallback()),
        "rate zero": attempt(fit(Automatic, "rate zero"), GradsanCallback()),
        "stray": attempt(fit(Manual, "stray"), GradsanCallback()),
        "manual plain": attempt(fit(Manual)),
        "manual correct": attempt(fit(Manual), GradsanCallback()),
        "shared": attempt(fit(Manual, "shared"), GradsanCallback()),
        "uncleared": attempt(fit(Manual, "uncleared"), GradsanCallback()),
        "older": attempt(fit(Older, package=pytorch_lightning), GradsanCallback()),
    }


def transformers(download=False):
    from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, Trainer, TrainingArguments

    from gradsan.transformers import GradsanCallback

    class Tuner(Trainer):
        fault, average, losses = None, 0.0, ()

        def compute_loss(self, model, inputs, return_outputs=False, **options):
            outputs = model(**inputs)
            loss = outputs.loss
            if self.fault == "leak":
                self.losses.append(loss)  # log
            if self.fault == "carried" and self.state.global_step >= 1:
                self.average = 0.9 * self.average + 0.1 * loss  # average
                return loss + self.average
            return (loss, outputs) if return_outputs else loss

    def tiny():
        sizes = {"n_positions": 8, "n_embd": 16, "n_layer": 2, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
        return AutoModelForCausalLM.from_config(GPT2Config(vocab_size=32, **sizes)), torch.randint(32, (32, 8))

    def pretrained():
        name, text = "distilbert/distilgpt2", "A graph serves once, and backward frees it."
        return AutoModelForCausalLM.from_pretrained(name), torch.tensor(
            [AutoTokenizer.from_pretrained(name).encode(text)] * 8
        )

    def tune(make, fault=None, **options):
        def train(callbacks):
            model, ids = make()
            rows = [{"input_ids": row, "labels": row} for row in ids]
            with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
                quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "use_cpu": True}
                arguments = TrainingArguments(folder, per_device_train_batch_size=2, **quiet, **options)
                trainer = Tuner(model, arguments, train_dataset=rows, eval_dataset=rows[:4], callbacks=callbacks)
                trainer.fault, trainer.losses = fault, []
                trainer.train()
            return model

        return train

    if download:
        try:
            pretrained()
        except OSError:
            return {}
        few = {"max_steps": 3, "optim": "sgd", "learning_rate": 0.01}
        return {
            "plain": attempt(tune(pretrained, **few)),
            "correct": attempt(tune(pretrained, **few), GradsanCallback()),
            "carried": attempt(tune(pretrained, "carried", **few), watch=True),
        }
    busy = {"max_steps": 6, "gradient_accumulation_steps": 2, "gradient_checkpointing": True}
    busy["gradient_checkpointing_kwargs"] = {"use_reentrant": False}
    busy |= {"eval_strategy": "steps", "eval_steps": 3, "logging_steps": 2}
    return {
        "plain": attempt(tune(tiny, **busy)),
        "carried": attempt(tune(tiny, "carried", max_steps=4, gradient_accumulation_steps=2), GradsanCallback()),
        "correct": attempt(tune(tiny, **busy), GradsanCallback()),
        "rate zero": attempt(tune(tiny, max_steps=12, learning_rate=0.0), GradsanCallback()),
        "leak": attempt(tune(tiny, "leak", max_steps=12), GradsanCallback()),
    }


def accelerate():
    from accelerate import Accelerator

    def loop(carried, clears_first=False):
        def train(callbacks):
            accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
            cell, state = nn.GRUCell(3, 3), torch.zeros(2, 3)
            parts = cell, torch.optim.SGD(cell.parameters(), lr=0.1), DataLoader(torch.randn(24, 3), batch_size=2)
            cell, optimizer, batches = accelerator.prepare(*parts)
            for batch in batches:
                with accelerator.accumulate(cell):
                    if clears_first:
                        optimizer.zero_grad()  # too soon
                    state = cell(batch, state if carried else state.detach())  # state
                    accelerator.backward(state.square().mean())
                    optimizer.step()
                    optimizer.zero_grad()
            return cell

        return train

    return {
        "plain": attempt(loop(False)),
        "correct": attempt(loop(False), watch=True),
        "carried": attempt(loop(True), watch=True),
        "discarded": attempt(loop(False, clears_first=True), watch=True),
    }


if __name__ == "__main__":
    frameworks = {"lightning": lightning, "transformers": transformers, "accelerate": accelerate}
    frameworks["distilgpt2"] = lambda: transformers(download=True)
    print(json.dumps(frameworks[sys.argv[1]]()))
