//! fio's `json` and `json+` reports.

use std::fmt::Write;
use std::time::SystemTime;

use serde_json::{Map, Value, json};

use super::{Direction, Entry, Report, millis, unix_millis};
use crate::bench::job::{Job, Metric, Plan};
use crate::bench::run::meter::Latencies;
use crate::store::io_path;

/// `with_bins` adds the histograms, as `json+` does.
pub fn text(report: &Report, with_bins: bool) -> String {
    let (plan, now) = (report.plan, SystemTime::now());
    let mut fields = json!({
        "fio version": report.version,
        "timestamp": unix_millis(now) / 1000,
        "timestamp_ms": unix_millis(now),
        "time": humantime::format_rfc3339_seconds(now).to_string(),
        "global options": object(plan.global_options.iter().cloned()),
        "jobs": Vec::from_iter(report.entries().iter().map(|entry| job(plan, entry, with_bins))),
    });
    let host = report.host();
    let disks = Vec::from_iter(host.disks().map(|disk| {
        let pairs = [
            ("ios", disk.operations),
            ("sectors", disk.sectors),
            ("merges", disk.merges),
            ("ticks", disk.ticks),
        ];
        let mut fields = json!({ "name": disk.name });
        for (name, [read, write]) in pairs {
            fields[format!("read_{name}")] = json!(read);
            fields[format!("write_{name}")] = json!(write);
        }
        fields["in_queue"] = json!(disk.in_queue);
        fields["util"] = json!(disk.utilisation);
        fields
    }));
    if !disks.is_empty() {
        fields["disk_util"] = disks.into();
    }
    if let Some((all, each)) = report.idleness() {
        let each = each.into_iter().map(|(cpu, idle)| (format!("cpu-{cpu}"), idle));
        let units = ["unit_mean", "unit_stddev"].map(|name| (name.to_owned(), 0.0));
        fields["cpu_idleness"] =
            object([("system".to_owned(), all)].into_iter().chain(each).chain(units));
    }
    let stages = plan.stages.iter().zip(report.results).map(|(stage, result)| {
        json!({
            "groupid": stage.instances[0].group,
            "place": report.place.describe(std::slice::from_ref(stage)),
            "io_path": Vec::from_iter(result.stats.iter().map(io_path)).join("; "),
            "memory_hits": result.hits[0],
            "disk_hits": result.hits[1],
        })
    });
    fields["blockyard"] = json!({
        "place": report.place.describe(&plan.stages),
        "stores": Vec::from_iter(stages),
        "notes": report.notes(),
    });
    let mut text = String::new();
    lay_out(&mut text, &fields, 0);
    text
}

/// Scripts search fio's JSON line by line, so this has its spaces and its six decimals.
fn lay_out(text: &mut String, value: &Value, depth: usize) {
    let (brackets, items): (_, Vec<_>) = match value {
        Value::Object(fields) => {
            ("{}", fields.iter().map(|(name, it)| (format!("{} : ", json!(name)), it)).collect())
        }
        Value::Array(items) => ("[]", items.iter().map(|it| (String::new(), it)).collect()),
        _ => {
            let _ = match value.as_f64().filter(|_| value.is_f64()) {
                Some(number) => write!(text, "{number:.6}"),
                None => write!(text, "{value}"),
            };
            return;
        }
    };
    *text += &brackets[..1];
    for (index, (label, item)) in items.into_iter().enumerate() {
        let comma = if index > 0 { "," } else { "" };
        let _ = write!(text, "{comma}\n{}{label}", "  ".repeat(depth + 1));
        lay_out(text, item, depth + 1);
    }
    let _ = write!(text, "\n{}{}", "  ".repeat(depth), &brackets[1..]);
}

fn job(plan: &Plan, entry: &Entry, with_bins: bool) -> Value {
    let (job, measured) = (&*entry.job, &entry.measured);
    let latency = |latencies: &Latencies, has_percentiles: bool| {
        let mut fields = json!({
            "min": latencies.least(),
            "max": latencies.most,
            "mean": latencies.mean(),
            "stddev": latencies.deviation(),
            "N": latencies.count(),
        });
        if has_percentiles && latencies.count() > 0 {
            let percentiles =
                job.percentiles.iter().map(|&it| (format!("{it:.6}"), latencies.percentile(it)));
            fields["percentile"] = object(percentiles);
            if with_bins {
                let histogram = &latencies.histogram;
                fields["bins"] = object(histogram.iter_recorded().map(|bucket| {
                    (
                        histogram.median_equivalent(bucket.value_iterated_to()),
                        bucket.count_at_value(),
                    )
                }));
            }
        }
        fields
    };
    let flow = |Direction { flow, bandwidth, iops, share, .. }: &Direction| {
        json!({
            "io_bytes": flow.bytes,
            "io_kbytes": flow.bytes >> 10,
            "bw_bytes": flow.bandwidth() as u64,
            "bw": flow.bandwidth() as u64 >> 10,
            "iops": flow.iops(),
            "runtime": millis(flow.runtime),
            "total_ios": flow.latencies.count(),
            "short_ios": 0,
            "drop_ios": 0,
            // As with fio's blocking engines, a call has no separate time of submission.
            "slat_ns": latency(&Latencies::new(), false),
            "clat_ns": latency(&flow.latencies, job.clat_percentiles),
            "lat_ns": latency(&flow.latencies, job.lat_percentiles),
            "bw_min": bandwidth.least as u64,
            "bw_max": bandwidth.most as u64,
            "bw_agg": share,
            "bw_mean": bandwidth.mean,
            "bw_dev": bandwidth.deviation,
            "bw_samples": bandwidth.count,
            "iops_min": iops.least as u64,
            "iops_max": iops.most as u64,
            "iops_mean": iops.mean,
            "iops_stddev": iops.deviation,
            "iops_samples": iops.count,
        })
    };
    let [nanos, micros, milliseconds] = entry.bands().map(object);
    let mut fields = json!({
    "jobname": job.name,
    "groupid": entry.group,
    "job_start": unix_millis(entry.started),
    "error": 0,
    "eta": 0,
    "elapsed": (measured.runtime / entry.instances as u32).as_secs_f64().ceil() as u64,
    "job options": options(plan, job),
    });
    for direction in &entry.directions {
        fields[direction.name] = flow(direction);
        if direction.name == "trim" {
            let (syncs, has_percentiles) =
                (&measured.syncs, job.clat_percentiles || job.lat_percentiles);
            fields["sync"] =
                json!({ "total_ios": syncs.count(), "lat_ns": latency(syncs, has_percentiles) });
        }
    }
    let rest = json!({
        "job_runtime": millis(measured.runtime),
        "usr_cpu": entry.cpu()[0],
        "sys_cpu": entry.cpu()[1],
        "ctx": measured.usage.switches as u64,
        "majf": measured.usage.major_faults as u64,
        "minf": measured.usage.minor_faults as u64,
        "iodepth_level": object(entry.depths()),
        "iodepth_submit": object(entry.batches()),
        "iodepth_complete": object(entry.batches()),
        "latency_ns": nanos,
        "latency_us": micros,
        "latency_ms": milliseconds,
        "latency_depth": job.iodepth,
        "latency_target": 0,
        "latency_percentile": 100.0,
        "latency_window": 0,
    });
    for (name, value) in rest.as_object().into_iter().flatten() {
        fields[name] = value.clone();
    }
    if job.shows_errors {
        (fields["total_err"], fields["first_error"]) = (json!(0), json!(0));
    }
    if let Some(description) = &job.description {
        fields["desc"] = json!(description);
    }
    if job.steady_state.is_on() {
        fields["steadystate"] = steady_state(entry);
    }
    fields
}

fn steady_state(Entry { job, steadiness, .. }: &Entry) -> Value {
    let rule = &job.steady_state;
    let (slope, unit) =
        (if rule.is_slope { "_slope" } else { "" }, if rule.is_percent { "%" } else { "" });
    let (means, mut data) = (steadiness.means(rule), json!({}));
    let latency = (rule.metric == Metric::Latency).then_some((Metric::Latency, "lat_ns"));
    for (metric, name) in
        [(Metric::Bandwidth, "bw"), (Metric::Iops, "iops")].into_iter().chain(latency)
    {
        let sample =
            |index| steadiness.samples.get(index).map_or(0, |it| it[metric as usize] as u64);
        data[format!("{}_mean", metric.name())] = json!(means[metric as usize] as u64);
        data[name] = (0..rule.samples()).map(sample).collect();
    }
    json!({
        "ss": format!("{}{slope}:{:.6}{unit}", rule.metric.name(), rule.limit),
        "duration": rule.duration.as_secs(),
        "attained": u8::from(steadiness.is_attained),
        "criterion": format!("{:.6}{unit}", steadiness.criterion),
        "max_deviation": steadiness.deviation,
        "slope": steadiness.slope,
        "data": data,
    })
}

/// fio-plot needs four options, so those are there even if they have their defaults.
fn options(plan: &Plan, job: &Job) -> Value {
    let mut options = job.options.clone();
    for (name, value) in [
        ("rw", job.rw()),
        ("bs", job.least_size().to_string()),
        ("iodepth", job.iodepth.to_string()),
        ("numjobs", job.numjobs.to_string()),
    ] {
        if !job.options.iter().chain(&plan.global_options).any(|option| option.0 == name) {
            options.push((name.to_owned(), value));
        }
    }
    object(options)
}

fn object(fields: impl IntoIterator<Item = (impl ToString, impl Into<Value>)>) -> Value {
    Map::from_iter(fields.into_iter().map(|(name, value)| (name.to_string(), value.into()))).into()
}
