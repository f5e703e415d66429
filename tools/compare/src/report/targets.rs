//! blockyard's performance targets, and whether a run's figures meet them.

use clap::ValueEnum;

use crate::plan::Contender::{self, *};
use crate::plan::Row;
use crate::results::Metric::{self, *};
use crate::results::{Results, Spread};

/// `ours`, divided by the best of `rivals`, is on the better side of `bound`.
#[derive(Clone, Copy)]
pub struct Target {
    pub row: Row,
    pub metric: Metric,
    pub ours: Contender,
    pub rivals: &'static [Contender],
    pub bound: f64,
}

pub struct Outcome {
    pub target: Target,
    pub rival: Contender,
    pub ratio: Spread,
    /// Why the figures do not settle the target.
    pub doubt: Option<&'static str>,
}

impl Outcome {
    pub fn reaches_bound(&self) -> bool {
        match self.target.metric.higher_is_better() {
            true => self.ratio.median >= self.target.bound,
            false => self.ratio.median <= self.target.bound,
        }
    }

    pub fn rival_title(&self) -> &'static str {
        match self.target.row {
            Row::Miss => "its own hits",
            Row::Bulk => "no bulk call",
            _ => self.rival.title(),
        }
    }

    pub fn is_met(&self) -> bool {
        self.reaches_bound() && self.doubt.is_none()
    }
}

/// The outcome of each target that the run has figures for.
pub fn judge(results: &Results) -> Vec<Outcome> {
    let all = Row::value_variants().iter().flat_map(|&row| targets(row));
    all.filter_map(|target| target.judge(results)).collect()
}

fn targets(row: Row) -> Vec<Target> {
    let (fio, peers) = (Contender::FIO_DEPTHS, Contender::DISK_PEERS);
    let of =
        |ours, metric, rivals: &'static [_], bound| Target { row, metric, ours, rivals, bound };
    let target = |metric, rivals, bound| of(Blockyard, metric, rivals, bound);
    match row {
        Row::GetOne => vec![
            target(Rate, &[Fio1], 0.85),
            target(Cpu, &[Fio1], 1.5),
            target(Rate, peers, 1.0),
            of(Blocking, Rate, peers, 1.0),
        ],
        // CPU per byte falls with depth, so that is against the same depth and not the best.
        Row::Get4k => vec![
            target(Rate, fio, 0.85),
            target(Cpu, &[Fio64], 1.35),
            target(Rate, peers, 1.0),
            of(Blocking, Rate, &[FoyerPsync, Rocksdb], 1.0),
        ],
        Row::Get64k | Row::Get1m => {
            vec![target(Rate, fio, 0.9), target(Rate, &[FioVerify], 1.0), target(Rate, peers, 1.0)]
        }
        Row::PutOne => vec![target(Bandwidth, &[ShardLocal], 0.5), target(Bandwidth, peers, 1.0)],
        Row::Put4k => vec![target(Bandwidth, &[ShardLocal], 0.85), target(Bandwidth, peers, 1.5)],
        Row::Put64k | Row::Put1m => {
            vec![target(Bandwidth, fio, 0.9), target(Bandwidth, peers, 1.0)]
        }
        Row::Durable => vec![target(Rate, &[Rocksdb, Fjall], 4.0)],
        Row::Hit1 | Row::Hit2 => {
            vec![target(Rate, &[QuickCache], if row == Row::Hit1 { 0.8 } else { 1.0 })]
        }
        Row::Miss => vec![target(Rate, &[Blockyard], 0.5)],
        Row::MemoryPut => vec![target(Rate, &[ShardLocal], 0.5), target(Rate, &[FoyerMemory], 1.0)],
        Row::Bulk => vec![target(Worst, &[Blockyard], 2.0)],
        // fjall and plain files cannot be kept out of the page cache, which holds the whole set.
        // Equal memory means meeting them there.
        Row::Mixed => [(Rate, 1.25), (P99, 1.0)]
            .into_iter()
            .flat_map(|(metric, bound)| {
                let direct = target(metric, &[FoyerUring, FoyerPsync, Rocksdb], bound);
                [direct, of(Buffered, metric, &[Fjall, Files], bound)]
            })
            .collect(),
        Row::Steady => Vec::new(),
        Row::Shards => vec![of(ShardLocal, Rate, &[OneShard], 1.7)],
    }
}

impl Target {
    fn judge(self, results: &Results) -> Option<Outcome> {
        let Self { row, metric, ours, .. } = self;
        let theirs = match row {
            Row::Miss => HitRate,
            Row::Bulk => QuietWorst,
            _ => metric,
        };
        let ratio = |&rival| Some((rival, results.ratio(row, (ours, metric), (rival, theirs))?));
        let mut ratios: Vec<_> = self.rivals.iter().filter_map(ratio).collect();
        ratios.sort_by(|a, b| a.1.median.total_cmp(&b.1.median));
        // The best rival is the one that blockyard does worst against.
        let &(rival, ratio) =
            if metric.higher_is_better() { ratios.first() } else { ratios.last() }?;
        let doubt = match results.spread(row, (ours, Compactions)) {
            Some(compactions) if compactions.median == 0.0 => Some("no compaction ran"),
            _ => (ratios.len() < self.rivals.len()).then_some("not every rival ran"),
        };
        Some(Outcome { target: self, rival, ratio, doubt })
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::plan::Scale;
    use crate::results::Sample;

    fn outcomes(row: Row, series: &[(Contender, Metric, [f64; 3])]) -> Vec<Outcome> {
        let samples = series.iter().flat_map(|&(contender, metric, values)| {
            (0..3).map(move |round| Sample {
                round,
                contender,
                figure: (row, metric, values[round]),
            })
        });
        judge(&Results {
            host: String::new(),
            scale: Scale::new(0, Duration::ZERO),
            runs: 1,
            rounds: 3,
            is_whole: false,
            stolen_percents: Vec::new(),
            samples: samples.collect(),
            failures: Vec::new(),
        })
    }

    #[test]
    fn a_ratio_is_taken_within_rounds_against_the_best_rival() {
        let [outcome] = &outcomes(
            Row::Durable,
            &[
                (Blockyard, Rate, [100.0, 400.0, 90.0]),
                (Rocksdb, Rate, [50.0, 100.0, 36.0]),
                (Fjall, Rate, [10.0; 3]),
            ],
        )[..] else {
            panic!("only one target has figures");
        };
        assert_eq!(outcome.rival, Rocksdb);
        assert_eq!(outcome.ratio, Spread { low: 2.0, median: 2.5, high: 4.0 });
        assert!(!outcome.is_met());
    }

    #[test]
    fn a_lower_cost_is_better_and_an_absent_rival_settles_nothing() {
        let mut series = vec![(Blockyard, P99, [1.0; 3]), (Rocksdb, P99, [2.5; 3])];
        let outcome = &outcomes(Row::Mixed, &series)[0];
        assert!(outcome.reaches_bound() && !outcome.is_met());
        series.extend([FoyerUring, FoyerPsync].map(|peer| (peer, P99, [9.0; 3])));
        let outcome = &outcomes(Row::Mixed, &series)[0];
        assert!(outcome.is_met() && outcome.rival == Rocksdb);
    }

    #[test]
    fn the_mixed_row_counts_only_while_compacting() {
        let mut series = vec![(Buffered, Rate, [9.0; 3]), (Buffered, Compactions, [0.0; 3])];
        series.extend([Fjall, Files].map(|peer| (peer, Rate, [1.0; 3])));
        assert!(!outcomes(Row::Mixed, &series)[0].is_met());
        series[1].2 = [2.0; 3];
        assert!(outcomes(Row::Mixed, &series)[0].is_met());
    }
}
