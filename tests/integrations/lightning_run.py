import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset

from tests.integrations.common import make_batch, make_mlp

BATCHES, EPOCHS = 4, 4


class Regressor(lightning.LightningModule):
    def __init__(self, build):
        super().__init__()
        self.net, self.build, self.losses = make_mlp(dtype=torch.float32), build, []

    def training_step(self, batch, index):
        x, y = batch
        output = self.net(x)
        self.output_dtype = output.dtype
        loss = torch.nn.functional.mse_loss(output, y)
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        self.opt = self.build(list(self.parameters()))
        scheduler = torch.optim.lr_scheduler.ExponentialLR(self.opt, 0.95)
        return [self.opt], [{"scheduler": scheduler, "interval": "step"}]


def fit(build, epochs=EPOCHS, save=None, resume=None, **options):
    module = Regressor(build)
    data = TensorDataset(*make_batch(0, (8 * BATCHES, 4), torch.float32))
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    trainer.fit(module, DataLoader(data, batch_size=8), ckpt_path=resume)
    if save:
        trainer.save_checkpoint(save)
    return module
