"""python -m benchmarks [NAME...]. docs/benchmarks.md says what each one measures."""

import argparse
import os
import tempfile
from pathlib import Path

from benchmarks import (
    billion,
    cluster,
    columns,
    divided,
    edges,
    family,
    features,
    hot_paths,
    networks,
    nist,
    parquet,
    pricing,
    race,
    reading,
    refreshing,
    scale,
    selection,
    serving,
    sweep,
    tables,
    threads,
    trainers,
    tuning,
    watching,
)

BENCHMARKS = {
    "text": race.from_text,
    "memory": race.in_memory,
    "edges": edges.start_and_limit,
    "first-fit": edges.first_fit,
    "threads": threads.scaling,
    "paths": hot_paths.beside_their_limits,
    "interrupts": edges.interrupts,
    "scale": scale.tenfold,
    "billion": billion.under_a_gigabyte,
    "workers": cluster.speed,
    "cluster": cluster.sorted_by_label,
    "selection": selection.working_sets,
    "flights": tables.late_flights,
    "trees": features.beside_trees,
    "reviews": features.on_text,
    "many-flights": features.ten_million,
    "pricing": pricing.beside_glum,
    "serving": serving.small_calls,
    "refresh": refreshing.next_day,
    "reading": reading.click_log,
    "wide": reading.wide_tables,
    "csv": tables.click_table,
    "parquet": parquet.huge_row_group,
    "family-clicks": family.on_clicks,
    "family-fashion": family.on_fashion,
    "lasso": columns.lasso,
    "classes": columns.ten_classes,
    "many-classes": columns.many_classes,
    "sweep": sweep.certified_share,
    "nist": nist.digits,
    "networks": networks.limits,
    "networks-release": networks.against_a_release,
    "hand": tuning.against_hand_settings,
    "overheads": networks.overheads,
    "lora": networks.lora,
    "divided": divided.in_two,
    "watch": watching.cost,
    "trainers": trainers.whole_runs,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(BENCHMARKS)}")
    parser.add_argument("--rows", type=int, default=2_000_000, help="of the click log")
    parser.add_argument(
        "--repeats", type=int, default=3, help="timed runs, of which the median counts"
    )
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the generated data here")
    options = parser.parse_args()
    if unknown := set(options.names) - set(BENCHMARKS):
        parser.error(f"there is no benchmark named {unknown.pop()}")

    Path("build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir="build") as scratch:  # on disk: /tmp may be memory
        folder = (options.keep or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        os.environ["SNUGFIT_CACHE_DIR"] = str(Path(scratch).resolve())  # some of them clear it
        for name in options.names or [name for name in BENCHMARKS if name != "billion"]:
            BENCHMARKS[name](folder, options.rows, options.repeats)


if __name__ == "__main__":  # Dask's workers import this file
    main()
