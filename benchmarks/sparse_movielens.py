"""Test AUC of each click model on MovieLens: `python -m benchmarks.sparse_movielens ml-latest-small`.

The label is a rating of 4 or more, and the columns are the user, the movie and its genres. Each figure is the
mean over random 80/20 splits, with the least and the most.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from burnish import CTRConfig, CTRTrainer


def read_ratings(folder: Path) -> pa.Table:
    ratings, movies = (pyarrow.csv.read_csv(folder / f"{name}.csv") for name in ("ratings", "movies"))
    rows = ratings.join(movies, "movieId").sort_by([("userId", "ascending"), ("movieId", "ascending")])
    return rows.select(["userId", "movieId", "genres"]).append_column(
        "label", [np.asarray(rows["rating"]) >= 4]
    )


def held_out_auc(rows: pa.Table, split: int, options: dict[str, object]) -> float:
    trains = np.random.default_rng(split).permutation(len(rows)) < 0.8 * len(rows)
    with tempfile.TemporaryDirectory() as folder:
        config = CTRConfig(output_dir=folder, list_columns=["genres"], logging_steps=0)
        vars(config).update(options)
        trainer = CTRTrainer(None, config, rows.filter(trains), rows.filter(~trains))
        trainer.train()
        return trainer.evaluate()["eval_auc"]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.sparse_movielens", description=__doc__)
    parser.add_argument("folder", type=Path, help="with ratings.csv and movies.csv")
    parser.add_argument("--models", nargs="+", default=["lr", "fm", "dnn", "deepfm", "dcnv2"])
    parser.add_argument("--splits", nargs="+", type=int, default=range(5), help="their seeds")
    parser.add_argument("--options", type=json.loads, default={}, metavar="JSON", help="in place of defaults")
    arguments = parser.parse_args()
    rows = read_ratings(arguments.folder)
    for model in arguments.models:
        found = [
            held_out_auc(rows, split, {"model": model} | arguments.options) for split in arguments.splits
        ]
        print(f"{model:7} {statistics.mean(found):.4f}  ({min(found):.4f} to {max(found):.4f})")


if __name__ == "__main__":
    main()
