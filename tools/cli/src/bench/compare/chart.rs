//! Charts as inline SVG. The page's style sheet colours them.

use maud::{Markup, html};

use super::Spread;

const WIDTH: f64 = 520.0;
const HEIGHT: f64 = 250.0;

/// Around the plot: left, right, top and bottom.
const MARGINS: [f64; 4] = [76.0, 22.0, 10.0, 26.0];

/// A longer line is drawn as the means of stretches of it.
const MAX_POINTS: usize = 240;

/// Positions along an axis with their labels. The first and the last are its ends.
pub type Ticks = Vec<(f64, String)>;

pub struct Line {
    /// Its classes in the style sheet.
    pub class: &'static str,
    pub points: Vec<(f64, f64)>,
}

/// Round numbers of `unit`s, from 0 to at least `most`.
pub fn linear_ticks(most: f64, unit: f64, label: impl Fn(f64) -> String) -> Ticks {
    let most = if most > 0.0 { most / unit } else { 1.0 };
    let magnitude = 10f64.powf((most / 5.0).log10().floor());
    let step = [1.0, 2.0, 5.0].into_iter().find(|it| it * magnitude * 5.0 >= most).unwrap_or(10.0);
    let values =
        (0..=(most / (step * magnitude)).ceil() as u32).map(|it| f64::from(it) * step * magnitude);
    values.map(|value| (value * unit, label((value * 1e6).round() / 1e6))).collect()
}

/// Round sizes from 0 to at least `most` bytes, with `suffix` after each.
pub fn byte_ticks(most: f64, suffix: &str) -> Ticks {
    let power = (f64::max(most / 2.0, 1.0).log(1024.0) as usize).min(4);
    let unit = ["B", "KiB", "MiB", "GiB", "TiB"][power];
    linear_ticks(most, 1024f64.powi(power as i32), |it| format!("{it} {unit}{suffix}"))
}

/// Powers of ten around two positions on a logarithmic axis.
pub fn decade_ticks(least: f64, most: f64, label: impl Fn(f64) -> String) -> Ticks {
    let first = least.min(most).floor() as i32;
    let decades = first..=(most.ceil() as i32).max(first + 1);
    decades.map(|decade| (f64::from(decade), label(10f64.powi(decade)))).collect()
}

pub fn lines(title: &str, x_ticks: &Ticks, y_ticks: &Ticks, lines: &[Line]) -> Markup {
    let [left, right, top, bottom] = MARGINS;
    let x = |value| along(x_ticks, value, left, WIDTH - right);
    let y = |value| along(y_ticks, value, HEIGHT - bottom, top);
    let points = |line: &Line| {
        let stretches = line.points.chunks(line.points.len().div_ceil(MAX_POINTS).max(1));
        String::from_iter(stretches.map(|stretch| {
            let mean = |of: fn(&(f64, f64)) -> f64| {
                stretch.iter().map(of).sum::<f64>() / stretch.len() as f64
            };
            format!("{},{} ", x(mean(|it| it.0)), y(mean(|it| it.1)))
        }))
    };
    html! {
        figure {
            figcaption { (title) }
            svg viewBox={ "0 0 " (WIDTH) " " (HEIGHT) } role="img" aria-label=(title) {
                @for (value, label) in y_ticks {
                    line.grid x1=(left) x2=(WIDTH - right) y1=(y(*value)) y2=(y(*value)) {}
                    text x=(left - 8.0) y=(y(*value)) dy="4" text-anchor="end" { (label) }
                }
                @for (value, label) in x_ticks {
                    line.grid x1=(x(*value)) x2=(x(*value)) y1=(top) y2=(HEIGHT - bottom) {}
                    text x=(x(*value)) y=(HEIGHT - 6.0) text-anchor="middle" { (label) }
                }
                @for line in lines {
                    polyline class=(line.class) points=(points(line)) {}
                }
            }
        }
    }
}

/// A ratio's range and median, on a logarithmic scale from an eighth to eight times.
pub(super) fn ratio(spread: Spread, class: &str) -> Markup {
    let x = |ratio: f64| (80.0 + ratio.log2().clamp(-3.0, 3.0) * 25.0).round();
    html! {
        svg.ratio viewBox="0 0 160 16" aria-hidden="true" {
            line.grid x1="5" x2="155" y1="8" y2="8" {}
            line.parity x1="80" x2="80" y1="0" y2="16" {}
            g class=(class) {
                line x1=(x(spread.least)) x2=(x(spread.most)) y1="8" y2="8" {}
                circle cx=(x(spread.median)) cy="8" r="3" {}
            }
        }
    }
}

/// The coordinate of `value`, on an axis drawn `from` one coordinate `to` another.
fn along(ticks: &Ticks, value: f64, from: f64, to: f64) -> f64 {
    let (first, last) = (ticks[0].0, ticks[ticks.len() - 1].0);
    ((from + (value - first) / (last - first) * (to - from)) * 10.0).round() / 10.0
}
