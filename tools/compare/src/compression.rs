//! Size and speed with each codec, beside RocksDB and fjall.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, ensure};

use crate::plan::Contender::{self, Blockyard, Fjall, Rocksdb};
use crate::plan::{Codec, Row, Scale, Values};
use crate::results::{Metric, Results, Spread};
use crate::rounds;

const ROWS: [(&str, [Row; 2], f64); 3] = [
    ("4 KiB", [Row::Put4k, Row::Get4k], 1.0 / 256.0),
    ("64 KiB", [Row::Put64k, Row::Get64k], 1.0 / 16.0),
    ("1 MiB", [Row::Put1m, Row::Get1m], 1.0),
];

/// fjall has no Zstandard.
const CASES: [(Values, Codec, &[Contender]); 5] = [
    (Values::Json, Codec::None, &[Blockyard, Rocksdb, Fjall]),
    (Values::Json, Codec::Lz4, &[Blockyard, Rocksdb, Fjall]),
    (Values::Json, Codec::Zstd, &[Blockyard, Rocksdb]),
    (Values::Random, Codec::None, &[Blockyard]),
    (Values::Random, Codec::Lz4, &[Blockyard]),
];

/// Runs the put and get rows among `wanted` in each case, and prints a table of medians.
pub fn compare(
    wanted: &[Row],
    contenders: &[Contender],
    rounds: usize,
    scale: Scale,
    dir: &Path,
) -> Result<()> {
    println!(
        "| Blocks | Values | Codec | Store | Bytes a byte put | Put, MiB/s | Against no codec \
         | Cold get, MiB/s | Against no codec |\n{}|",
        "|---".repeat(9)
    );
    for (size, [put, get], mib) in ROWS.into_iter().filter(|it| wanted.contains(&it.1[0])) {
        let mut runs = BTreeMap::<_, Vec<Results>>::new();
        for round in 0..rounds {
            let mut cases = CASES;
            if round % 2 == 1 {
                cases.reverse();
            }
            for (values, codec, able) in cases {
                let able =
                    Vec::from_iter(able.iter().copied().filter(|it| contenders.contains(it)));
                let scale = Scale { values, codec, ..scale };
                let run = rounds::run(&[put, get], &able, round..round + 1, scale, dir)?;
                ensure!(run.failures.is_empty(), "{}", run.failures.join("; "));
                runs.entry((values, codec)).or_default().push(run);
            }
        }
        for (values, codec, able) in CASES {
            for &store in able.iter().filter(|it| contenders.contains(it)) {
                let figures = |codec, row, metric| {
                    let runs = runs[&(values, codec)].iter();
                    runs.filter_map(move |run| Some(run.spread(row, (store, metric))?.median))
                };
                let median =
                    |row, metric| Spread::of(figures(codec, row, metric)).map(|it| it.median);
                let speed = |row, metric, unit: f64| {
                    let pairs = figures(codec, row, metric).zip(figures(Codec::None, row, metric));
                    let Spread { low, median: gain, high } = Spread::of(pairs.map(|(a, b)| a / b))?;
                    let gain = format!("{gain:.2} ({low:.2} to {high:.2})");
                    let gain = if codec == Codec::None { "" } else { &gain };
                    Some(format!("{:.0} | {gain}", median(row, metric)? * unit))
                };
                println!(
                    "| {size} | {values:?} | {codec:?} | {store:?} | {} | {} | {} |",
                    median(put, Metric::Space).map(|it| format!("{it:.2}")).unwrap_or_default(),
                    speed(put, Metric::Bandwidth, 1.0).unwrap_or_default(),
                    speed(get, Metric::Rate, mib).unwrap_or_default(),
                );
            }
        }
    }
    Ok(())
}
