"""The callbacks for the transformers Trainer and for Lightning. Keras's has its own processes."""

import contextlib
import importlib

import pytest

import nanproof as nf

torch = pytest.importorskip("torch")

BATCH, ACCUMULATED = 2, 3
GUILTY = 4 * ACCUMULATED + 1  # the second batch of step 4


def rows(bad):
    data = 1 + torch.rand(18 * BATCH, 3, generator=torch.Generator().manual_seed(0))
    data[GUILTY * BATCH + 1] = bad
    return data


def loss_of(layers, x):
    return ((9 + layers(x)).float() ** 2 * x).sqrt().mean()  # fault


def layers():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Dropout(0.5))


def with_trainer(data, steps, folder, watch):
    transformers = pytest.importorskip("transformers")

    class Trainer(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return loss_of(model, inputs["x"])

        def _get_train_sampler(self, *_):
            return range(len(data))

    sizes = {"per_device_train_batch_size": BATCH, "gradient_accumulation_steps": ACCUMULATED}
    quiet = {"disable_tqdm": True, "save_strategy": "no", "remove_unused_columns": False}
    schedule = {"max_steps": steps, "lr_scheduler_type": "constant", "learning_rate": 0.01}
    arguments = transformers.TrainingArguments(folder, use_cpu=True, **sizes | quiet | schedule)
    callbacks = [importlib.import_module("nanproof.transformers").Watch()] if watch else []
    dataset = [{"x": x} for x in data]
    trainer = Trainer(layers(), arguments, train_dataset=dataset, callbacks=callbacks)

    def train():
        with contextlib.ExitStack() as stack:
            stack.callback(lambda: "training_step" in vars(trainer) and pytest.fail("left on"))
            trainer.train()

    return train, trainer.model


def with_lightning(data, steps, folder, watch, manual=False, scaled=False):
    lightning = pytest.importorskip("lightning.pytorch")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers, self.automatic_optimization = layers(), not manual

        def training_step(self, x, index):
            loss = loss_of(self.layers, x)
            self.log("loss", loss)
            if not manual:
                return {"loss": loss}
            self.manual_backward(loss)
            if (index + 1) % ACCUMULATED == 0:
                self.optimizers().step()
                self.optimizers().zero_grad()
            return None

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    scaler = torch.amp.GradScaler("cpu", 2.0**20)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_steps=steps,
        accumulate_grad_batches=1 if manual else ACCUMULATED,
        callbacks=[importlib.import_module("nanproof.lightning").Watch()] if watch else [],
        plugins=[lightning.plugins.MixedPrecision("16-mixed", "cpu", scaler)] if scaled else [],
        default_root_dir=folder,
        **dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False),
    )
    module = Module()
    return lambda: trainer.fit(module, torch.utils.data.DataLoader(data, BATCH)), module


@pytest.mark.parametrize(
    ("make", "options", "bad", "place"),
    [
        (with_trainer, {}, -1, "micro-batch 1"),
        (with_trainer, {}, 0, "micro-batch 1"),
        (with_lightning, {}, -1, f"batch {GUILTY}"),
        (with_lightning, {}, 0, f"batch {GUILTY}"),
        (with_lightning, {"scaled": True}, -1, f"batch {GUILTY}"),
        (with_lightning, {"manual": True}, 0, "Step 4"),
    ],
)
def test_it_stops_with_the_weights_of_the_steps_before(
    make, options, bad, place, tmp_path, stopped_at
):
    train, model = make(rows(bad), 6, tmp_path, True, **options)
    with pytest.raises(nf.NonFiniteError, match=f"{place}: ") as caught:
        train()
    stopped_at(caught.value, 4, "forward" if bad else "backward", "sqrt")
    batch = caught.value.arguments[0]
    assert (batch["x"] if make is with_trainer else batch)[1].tolist() == [bad] * 3
    assert f"batch of {BATCH}: 1\n" in str(caught.value)
    assert "as they were before this step" in str(caught.value)

    train, plain = make(rows(bad), 4, tmp_path, False, **options)
    train()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("make", [with_trainer, with_lightning])
def test_a_healthy_run_gives_the_same_bits(make, tmp_path):
    found = []
    for watch in (True, False):
        train, model = make(rows(1), 6, tmp_path, watch)
        train()
        found.append((model.state_dict(), torch.get_rng_state()))
    torch.testing.assert_close(*found, rtol=0, atol=0)
