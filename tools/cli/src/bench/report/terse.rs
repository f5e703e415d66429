//! fio's `terse` report: a line for each job, whose fields scripts find by counting.

use super::{Direction, Entry, Report, millis};
use crate::bench::run::meter::Latencies;
use crate::output::printable;

/// A line has this many percentiles, whatever the job asks for.
const PERCENTILES: usize = 20;

/// `version` is from 3 to 5.
pub fn text(report: &Report, version: u8) -> String {
    // No field is free, so the place goes with the program's name.
    let program = format!("{}@{}", report.version, report.place.describe(&report.plan.stages));
    let host = report.host();
    let line = |entry: &Entry| {
        let (job, usage) = (&entry.job, entry.measured.usage);
        let mut fields =
            vec![format!("{version};{};{};{};0", field(&program), field(&job.name), entry.group)];
        let shown = entry.directions.iter().filter(|it| version > 3 || it.name != "trim");
        fields.extend(shown.map(|it| direction(entry, it, version)));
        fields.extend(entry.cpu().map(|share| format!("{share:.6}%")));
        fields.extend(
            [usage.switches, usage.major_faults, usage.minor_faults].map(|it| format!("{it:.0}")),
        );
        fields.extend(entry.depths().map(|(_, share)| format!("{share:.1}%")));
        let [nanos, mut micros, milliseconds] = entry.bands();
        micros[0].1 += nanos.iter().map(|band| band.1).sum::<f64>();
        fields.extend(micros.iter().chain(&milliseconds).map(|(_, share)| format!("{share:.2}%")));
        for disk in host.disks() {
            fields.push(field(disk.name));
            let counts = [disk.operations, disk.merges, disk.ticks].into_iter().flatten();
            fields.extend(counts.chain([disk.in_queue]).map(|count| count.to_string()));
            fields.push(format!("{:.2}%", disk.utilisation));
        }
        fields.extend(job.shows_errors.then(|| "0;0".to_owned()));
        fields.extend(job.description.as_deref().filter(|it| !it.is_empty()).map(field));
        fields.join(";")
    };
    Vec::from_iter(report.entries().iter().map(line)).join("\n")
}

fn direction(entry: &Entry, direction: &Direction, version: u8) -> String {
    let (job, Direction { flow, bandwidth, iops, share, .. }) = (&entry.job, direction);
    let latencies = &flow.latencies;
    let totals =
        [flow.bytes >> 10, flow.bandwidth() as u64 >> 10, flow.iops() as u64, millis(flow.runtime)];
    let mut fields = Vec::from(totals.map(|it| it.to_string()));
    fields.extend([latency(&Latencies::new()), latency(latencies)]);
    let has_percentiles = latencies.count() > 0 && (job.clat_percentiles || job.lat_percentiles);
    fields.extend((0..PERCENTILES).map(|index| match job.percentiles.get(index) {
        Some(&it) if has_percentiles => format!("{it:.6}%={}", latencies.percentile(it) / 1000),
        _ => "0%=0".to_owned(),
    }));
    fields.push(latency(latencies));
    let (least, most) = (bandwidth.least as u64, bandwidth.most as u64);
    fields.push(format!(
        "{least};{most};{share:.6}%;{:.6};{:.6}",
        bandwidth.mean, bandwidth.deviation
    ));
    if version == 5 {
        fields.push(format!("{};{};{}", bandwidth.count, iops.least as u64, iops.most as u64));
        fields.push(format!("{:.6};{:.6};{}", iops.mean, iops.deviation, iops.count));
    }
    fields.join(";")
}

/// In microseconds.
fn latency(of: &Latencies) -> String {
    let (mean, deviation) = (of.mean() / 1e3, of.deviation() / 1e3);
    format!("{};{};{mean:.6};{deviation:.6}", of.least() / 1000, of.most / 1000)
}

fn field(text: &str) -> String {
    printable(text).replace(';', "\\x3b")
}
