//! The chart: a bar for each headline ratio, on a logarithmic axis where right is better.

use super::targets::Outcome;
use crate::plan::Contender;
use crate::results::Metric;

const WIDTH: f64 = 920.0;
const MARGIN: f64 = 20.0;
const RIVAL_X: f64 = 205.0;
const AXIS: (f64, f64) = (420.0, 830.0);
const TOP: f64 = 106.0;
const LINE: f64 = 19.0;
const GROUP_GAP: f64 = 9.0;

/// It brings its own background, since a page's theme need not be the one that an image is told.
const STYLE: &str = "\
text{font:13px system-ui,'Segoe UI',Helvetica,Arial,sans-serif;fill:#1f2328}\
.card{fill:#fff;stroke:#d1d9e0}.grid{stroke:#e4e8ec}.ink{stroke:#1f2328}.soft{fill:#59636e}\
.strong{font-weight:600}.title{font-size:17px;font-weight:600}\
.met{fill:#4c9be8}.missed{fill:#f0953f}.mark{fill:#1f2328}\
@media(prefers-color-scheme:dark){text,.mark{fill:#f0f6fc}.card{fill:#0d1117;stroke:#3d444d}\
.grid{stroke:#262c36}.ink{stroke:#f0f6fc}.soft{fill:#9198a1}}";

/// A target's ratios, inverted where less is better.
struct Bar<'a> {
    outcome: &'a Outcome,
    low: f64,
    median: f64,
    high: f64,
    bound: f64,
}

impl<'a> Bar<'a> {
    fn new(outcome: &'a Outcome) -> Self {
        let power = if outcome.target.metric.higher_is_better() { 1 } else { -1 };
        let Outcome { ratio, target, .. } = outcome;
        let [low, median, high, bound] =
            [ratio.low, ratio.median, ratio.high, target.bound].map(|it| it.powi(power));
        Self { outcome, low: low.min(high), median, high: high.max(low), bound }
    }

    fn label(&self) -> String {
        let rival = self.outcome.rival;
        let name = match rival {
            Contender::FioVerify => "fio with checksums",
            Contender::ShardLocal => "shard-local",
            _ if rival.fio_depth().is_some() => "fio",
            _ => self.outcome.rival_title(),
        };
        match self.outcome.target.metric {
            Metric::Cpu => format!("CPU economy, vs {name}"),

            _ if self.outcome.target.ours == Contender::Buffered => {
                format!("page cache, vs {name}")
            }
            _ => format!("vs {name}"),
        }
    }
}

fn is_headline(outcome: &&Outcome) -> bool {
    let target = outcome.target;
    target.metric != Metric::P99 && target.ours != Contender::Blocking
}

pub fn svg(outcomes: &[Outcome]) -> String {
    let bars: Vec<_> = outcomes.iter().filter(is_headline).map(Bar::new).collect();
    let powers = bars.iter().flat_map(|bar| [bar.low, bar.high, bar.bound]).map(f64::log2);
    let (least, most) = powers.fold((-1.0, 1.0), |(a, b), it| (it.min(a), it.max(b)));
    let (least, most) = (least.floor().max(-6.0), most.ceil().min(8.0));
    let x = |ratio: f64| {
        AXIS.0 + (AXIS.1 - AXIS.0) * (ratio.log2().clamp(least, most) - least) / (most - least)
    };

    let (mut body, mut y) = (String::new(), TOP);
    for group in bars.chunk_by(|a, b| a.outcome.target.row == b.outcome.target.row) {
        body += &line("grid", (MARGIN, y), (WIDTH - MARGIN, y));
        y += GROUP_GAP / 2.0;
        let title = group[0].outcome.target.row.title();
        body += &text("strong", "start", MARGIN, y + LINE / 2.0, title);
        for bar in group {
            let middle = y + LINE / 2.0;
            let class = if bar.outcome.is_met() { "met" } else { "missed" };
            body += &text("soft", "start", RIVAL_X, middle, &bar.label());
            body += &block(class, x(bar.median.min(1.0)), x(bar.median.max(1.0)), middle);
            body += &line("ink", (x(bar.low), middle), (x(bar.high), middle));
            body += &diamond(x(bar.bound), middle);
            body += &text("strong", "end", WIDTH - MARGIN, middle, &format!("{:.2}×", bar.median));
            y += LINE;
        }
        y += GROUP_GAP / 2.0;
    }

    let mut grid = String::new();
    for power in least as i32..=most as i32 {
        let at = x(2f64.powi(power));
        let label =
            if power < 0 { format!("1/{}", 1 << -power) } else { format!("{}×", 1 << power) };
        grid += &line(if power == 0 { "ink" } else { "grid" }, (at, TOP), (at, y));
        grid += &text("soft", "middle", at, TOP - 12.0, &label);
    }
    let height = y + MARGIN / 2.0;
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {WIDTH} {height}' width='{WIDTH}' \
         height='{height}' role='img'>\n<title>blockyard against fio and its peers</title>\n\
         <style>{STYLE}</style>\n<rect class='card' x='.5' y='.5' width='{}' height='{}' rx='8'/>\n\
         {}{grid}{body}</svg>\n",
        WIDTH - 1.0,
        height - 1.0,
        heading(),
    )
}

fn heading() -> String {
    let (title, y) = ("blockyard as a multiple of fio and of the best peer: right is better", 60.0);
    let key = |x: f64, label| text("soft", "start", x, y, label);
    [
        text("title", "start", MARGIN, 28.0, title),
        block("met", MARGIN, MARGIN + 20.0, y) + &key(MARGIN + 26.0, "target met"),
        block("missed", 140.0, 160.0, y) + &key(166.0, "target not met"),
        diamond(290.0, y) + &key(302.0, "target"),
        line("ink", (370.0, y), (394.0, y)) + &key(400.0, "lowest to highest round"),
    ]
    .concat()
}

fn text(class: &str, anchor: &str, x: f64, middle: f64, words: &str) -> String {
    let y = middle + 4.5;
    format!("<text class='{class}' text-anchor='{anchor}' x='{x:.1}' y='{y:.1}'>{words}</text>\n")
}

fn line(class: &str, (x1, y1): (f64, f64), (x2, y2): (f64, f64)) -> String {
    format!("<path class='{class}' d='M{x1:.1} {y1:.1}L{x2:.1} {y2:.1}'/>\n")
}

fn block(class: &str, left: f64, right: f64, middle: f64) -> String {
    let (top, width) = (middle - 6.5, (right - left).max(2.0));
    format!("<rect class='{class}' x='{left:.1}' y='{top:.1}' width='{width:.1}' height='13'/>\n")
}

fn diamond(x: f64, middle: f64) -> String {
    format!("<path class='mark' d='M{x:.1} {:.1}l4 4l-4 4l-4 -4z'/>\n", middle - 4.0)
}
