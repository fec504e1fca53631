"""Fine-tune a Transformers classifier under Lightning. Stop it, run it again, and it goes on.

    python examples/lightning_fine_tune.py run --stop-after 1
    python examples/lightning_fine_tune.py run

That ends with the same bits as a run that never stopped. A tiny BERT and made-up token ids keep it
offline; `--model` takes the name or folder of a pretrained model instead.
"""

import argparse

import lightning.pytorch as pl
import torch
import transformers
from torch.utils.data import DataLoader, TensorDataset

from portackpt.lightning import CheckpointIO, ExactResume

VOCABULARY = 100


class Classifier(pl.LightningModule):
    def __init__(self, name, steps, lr=1e-3):
        super().__init__()
        self.save_hyperparameters()
        factory = transformers.AutoModelForSequenceClassification
        if name:
            self.model = factory.from_pretrained(name, num_labels=2).train()
        else:
            sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": VOCABULARY}
            config = transformers.BertConfig(num_hidden_layers=2, num_attention_heads=2, **sizes)
            self.model = factory.from_config(config)

    def training_step(self, batch, index):
        tokens, labels = batch
        loss = self.model(tokens, labels=labels).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.lr)
        schedule = transformers.get_linear_schedule_with_warmup(optimizer, 4, self.hparams.steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder")
    parser.add_argument("--model")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--stop-after", type=int, metavar="EPOCHS")
    options = parser.parse_args(arguments)

    torch.manual_seed(0)
    tokens = torch.randint(1, VOCABULARY, (64, 12))
    labels = (tokens[:, 0] >= VOCABULARY // 2).long()
    loader = DataLoader(TensorDataset(tokens, labels), batch_size=16, shuffle=True)

    trainer = pl.Trainer(
        max_epochs=options.stop_after or options.epochs,
        plugins=[CheckpointIO()],
        callbacks=[pl.callbacks.ModelCheckpoint(options.folder, save_last=True), ExactResume()],
        devices=1,
        logger=False,
    )
    trainer.fit(Classifier(options.model, options.epochs * len(loader)), loader, ckpt_path="last")


if __name__ == "__main__":
    main()
