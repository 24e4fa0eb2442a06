"""The command for click models."""

from pathlib import Path

from burnish.cli.command import Command
from burnish.configs.ctr import CTRConfig
from burnish.errors import BurnishError


def run(config: CTRConfig) -> None:
    """Trains, evaluates and predicts, as far as there is a dataset for each."""
    if config.model_name_or_path and not (
        config.dataset_name or config.eval_dataset_name or config.predict_dataset_name
    ):
        raise BurnishError("Give a dataset_name, an eval_dataset_name or a predict_dataset_name.")

    from burnish.logs.display import print_metrics
    from burnish.sparse.trainer import CTRTrainer

    trainer = CTRTrainer(args=config)
    results, written = {}, []
    if config.dataset_name:
        results["train"] = trainer.train().metrics
        written.append(f"Saved to {config.output_dir}")
        if config.save_strategy == "no":
            trainer.save_model()
    if trainer.evaluates:
        scores = trainer.evaluate()
        results["eval"] = {name: value for name, value in scores.items() if name.startswith("eval_")}
    if config.predict_dataset_name:
        file = Path(config.output_dir).expanduser() / "predictions.csv"
        trainer.write_predictions(config.predict_dataset_name, file)
        written.append(f"Wrote {file}")
    if trainer.is_first_rank:
        for split, metrics in results.items():
            print_metrics(split, metrics)
        print(*written, sep="\n")


CTR_COMMAND = Command("ctr", "Train a click model on sparse tables, or predict with one.", (CTRConfig,), run)
