"""Lightning in two ways: a trial on each GPU, then the best one across all GPUs together.

    charm-gpusched run lightning_trials.py

Needs lightning. Always give the Trainer `devices=1`: with more, it starts this script again.
"""

from charm4py import charm

from charm_gpusched import PlacementGroup, Resources, context, pool


def train(learning_rate):
    # Imported here, so that only the processes that train pay for it.
    import lightning
    import torch

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(2, 1, bias=False)

        def training_step(self, batch):
            inputs, targets = batch
            return torch.nn.functional.mse_loss(self.linear(inputs), targets)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), learning_rate)

    torch.manual_seed(0)
    inputs = torch.randn(1000, 2)
    targets = inputs @ torch.tensor([[2.0], [-3.0]]) + torch.randn(1000, 1) / 10
    batches = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(inputs, targets), 50)

    # A rank sees only its own GPU, so Lightning takes it for a node.
    # For a task without a group, world_size is 1.
    here = context()
    trainer = lightning.Trainer(
        devices=1,
        num_nodes=here.world_size,
        strategy="ddp" if here.world_size > 1 else "auto",
        max_steps=60,
        logger=False,  # Trials share a directory: give each one's logs and checkpoints a name.
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    model = Regression()
    trainer.fit(model, batches)

    model.cpu()
    return {
        "place": f"{here.host}, GPUs {here.gpu_ids}",
        "rank": f"{trainer.global_rank + 1}/{trainer.world_size}",
        "loss": model.training_step((inputs, targets)).item(),
        "weights": model.linear.weight.flatten().tolist(),
    }


def main(args):
    rates = [0.001, 0.01, 0.1]
    trials = dict(zip(rates, pool.map(train, rates), strict=True))
    for rate, trial in trials.items():
        print(f"learning rate {rate}: loss {trial['loss']:.3f} on {trial['place']}")

    best = min(rates, key=lambda rate: trials[rate]["loss"])
    every_worker = PlacementGroup([Resources()] * pool.size)
    for rank in pool.apply_async(train, (best,), resources=every_worker).get():
        a, b = rank["weights"]
        print(f"rank {rank['rank']} on {rank['place']}: weights {a:.6f} {b:.6f}")
    charm.exit()


charm.start(main)
