"""One side of the benchmark: a cluster, driven by PySpark from a process of its own."""

import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from multiprocessing import Pipe, Process
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from pyspark import SparkConf
from pyspark.sql import SparkSession

import tpch


@dataclass
class Run:
    result: str
    seconds: float
    map_outputs: int
    shuffled_bytes: int


def java(spark: SparkSession) -> Any:
    return spark._jvm.blockyard.spark


def on_java(name: str, spark: SparkSession) -> str:
    return str(java(spark).Meter.run(name))


def with_small_splits(spark: SparkSession) -> str:
    """A query with a map task for each file."""
    spark.conf.set("spark.sql.files.openCostInBytes", "128m")
    try:
        return tpch.query(spark, "Three-way join")
    finally:
        spark.conf.unset("spark.sql.files.openCostInBytes")


JOBS: dict[str, Callable[[SparkSession], str]] = {
    **{
        f"{size}, {writer}": partial(on_java, f"{size}_{writer}".upper())
        for size in ("Small", "Large")
        for writer in ("bypass", "unsafe", "sort")
    },
    **{f"TPC-H, {name.lower()}": partial(tpch.query, name=name) for name in tpch.QUERIES},
    "TPC-H, three-way join of small files": with_small_splits,
    "TPC-H, sort": tpch.sort,
    "TPC-H, grouping in Python": tpch.group_in_python,
}


def serve(pipe: Connection, settings: dict[str, str], tables: Path | None, scale: float) -> None:
    """Runs each job that is named on the pipe, until it gets None."""
    os.setpgrp()
    spark = SparkSession.builder.config(conf=SparkConf().setAll([*settings.items()])).getOrCreate()
    meter = java(spark).Meter()
    if tables:
        if not tables.exists():
            tpch.generate(spark, tables, scale)
        tpch.register(spark, tables)
    pipe.send(None)
    while name := pipe.recv():
        meter.start()
        start = time.perf_counter()
        result = JOBS[name](spark)
        seconds = time.perf_counter() - start
        pipe.send(Run(result, seconds, *meter.stop()))
    spark.stop()


class Contestant:
    """Its cluster is suspended between jobs, so that it takes no time from the other's."""

    def __init__(self, settings: dict[str, str], tables: Path | None, scale: float) -> None:
        self._pipe, theirs = Pipe()
        self._process = Process(target=serve, args=(theirs, settings, tables, scale), daemon=True)
        self._process.start()
        theirs.close()
        self._pipe.recv()
        self._signal(signal.SIGSTOP)

    def run(self, job: str) -> Run:
        self._signal(signal.SIGCONT)
        self._pipe.send(job)
        run: Run = self._pipe.recv()
        self._signal(signal.SIGSTOP)
        return run

    def close(self) -> None:
        if self._process.is_alive():
            self._signal(signal.SIGCONT)
            self._pipe.send(None)
            self._process.join()

    def _signal(self, number: int) -> None:
        assert self._process.pid
        os.killpg(self._process.pid, number)
