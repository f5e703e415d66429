//! The copy of some jobs that fio is given.
//!
//! It is written from the plan, and holds only numbers and fio's own words. No name or path from a
//! job file reaches fio, so it can touch nothing outside its working directory.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::time::Duration;

use super::PERCENTILES;
use crate::bench::job::{Amount, Extent, File, Instance, Job, Stage, WRITE};
use crate::bench::run::meter::slot_of;

/// fio's lines are too short to name many more.
pub const MAX_FILES: usize = 512;

struct JobFile<'a> {
    text: String,
    files: &'a [File],
    folders_per_place: usize,
}

/// Files are dealt to folders named `0`, `1` and so on, place after place. Each job is a group named
/// by [`name_of`].
pub fn job_file(stages: &[Stage], folders_per_place: usize) -> String {
    let files = &stages[0].files;
    let mut copy = JobFile { text: "[global]\n".to_owned(), files, folders_per_place };
    // The latency of a call includes its submission.
    copy.text += "group_reporting\nlat_percentiles=1\nclat_percentiles=0\nper_job_logs=0\n";
    copy.text += "thread\ndisk_util=0\nverify_state_save=0\n";
    copy.set("percentile_list", list(PERCENTILES, ":"));

    // fio lays out no file that a writer has created, and reads its holes without the device.
    let writers = stages.iter().flat_map(|it| &it.instances).filter(|it| !it.job.needs_layout());
    let mut sparse = BTreeSet::from_iter(writers.flat_map(|it| &it.extents).map(|it| it.file));
    for Stage { instances, .. } in stages {
        for extent in instances.iter().filter(|it| it.lays_out).flat_map(|it| &it.extents) {
            if sparse.remove(&extent.file) {
                copy.add_layout(extent.file);
            }
        }
        for (index, instance) in instances.iter().enumerate() {
            copy.add(instance, index == 0);
            let filled = instance.extents.iter().filter(|it| fills(instance, it, &files[it.file]));
            filled.for_each(|extent| _ = sparse.remove(&extent.file));
        }
    }
    copy.text
}

pub fn name_of(instance: &Instance) -> String {
    format!("job{}", instance.number - instance.copy)
}

/// Whether an instance is sure to write the whole of an extent's file.
fn fills(Instance { job, .. }: &Instance, extent: &Extent, file: &File) -> bool {
    let size = file.blocks * file.block_size;
    let is_cut_short = job.runtime.is_some()
        || job.io_size.is_some()
        || job.number_ios.is_some()
        || job.filesize.is_some();
    job.writes()
        && job.directions == [false, true]
        && job.uses_blocks()
        && !job.revisits()
        && !is_cut_short
        && extent.len == size
        && size.is_multiple_of(job.least_size())
}

impl JobFile<'_> {
    fn set(&mut self, name: &str, value: impl Display) {
        self.text += &format!("{name}={value}\n");
    }

    fn set_some(&mut self, name: &str, value: Option<impl Display>) {
        value.into_iter().for_each(|value| self.set(name, value));
    }

    fn path(&self, file: usize) -> String {
        let folders = self.folders_per_place;
        format!("{}/f{file}", self.files[file].place * folders + file % folders)
    }

    fn add_layout(&mut self, file: usize) {
        let size = self.files[file].blocks * self.files[file].block_size;
        self.text += "[layout]\nstonewall\nrw=write\nend_fsync=1\n";
        self.set("filename", self.path(file));
        self.set("size", size);
        self.set("bs", 1 << size.trailing_zeros().min(20));
    }

    fn add(&mut self, instance: &Instance, starts_stage: bool) {
        let (job, name) = (&*instance.job, name_of(instance));
        self.text += &format!("[{name}]\n");
        self.set("stonewall", u8::from(starts_stage));
        self.set("new_group", u8::from(instance.copy == 0));
        self.set("write_bw_log", &name);
        self.set("write_lat_log", name);
        self.set("log_avg_msec", slot_of(job).as_millis());
        self.set("ioengine", job.ioengine.name());
        self.set("iodepth", job.depth());
        // Offloaded submission can hang fio's asynchronous engines.
        for (name, value) in job.verbatim.iter().filter(|option| option.0 != "io_submit_mode") {
            self.set(name, if value.is_empty() { "1" } else { value });
        }
        if job.exitall {
            self.text += "exitall\nexit_what=stonewall\n";
        }
        let own_cpu = job.cpus.iter().cycle().nth(instance.copy).filter(|_| job.splits_cpus);
        let cpus = own_cpu.map_or_else(|| list(&job.cpus, ","), usize::to_string);
        self.set_some("cpus_allowed", Some(cpus).filter(|cpus| !cpus.is_empty()));

        self.set("filename", list(instance.extents.iter().map(|it| self.path(it.file)), ":"));
        self.set("offset", instance.extents[0].start);
        let whole = instance.extents.iter().map(|it| it.len).sum();
        self.set("size", job.size_bytes().unwrap_or(whole));
        self.set_some("filesize", job.filesize.map(|(least, most)| format!("{least}-{most}")));
        self.add_pattern(job);
        self.add_times(job);

        self.set("direct", u8::from(job.direct));
        self.set("invalidate", u8::from(job.invalidate));
        self.set("overwrite", u8::from(job.overwrite));
        self.set("fsync", job.fsync);
        self.set("fdatasync", job.fdatasync);
        self.set("end_fsync", u8::from(job.end_fsync));
        self.set_some("sync", job.sync);
        // fio can verify only what it has itself written with headers.
        let verify = job.verify.map(|it| if it.starts_with("pattern") { "crc32c" } else { it });
        self.set_some("verify", verify.filter(|_| job.directions[WRITE]));
        let pattern = list(job.buffers.pattern.iter().take(512).map(|it| format!("{it:02x}")), "");
        self.set_some("buffer_pattern", (!pattern.is_empty()).then(|| format!("0x{pattern}")));
        self.set("do_verify", u8::from(job.do_verify));
    }

    fn add_pattern(&mut self, job: &Job) {
        self.set("rwmixread", job.read_share);
        if job.sizes.iter().all(|it| it.split.is_empty()) {
            self.set(
                "bsrange",
                list(job.sizes.iter().map(|it| format!("{}-{}", it.least, it.most)), ","),
            );
        } else {
            self.set("bs", list(job.sizes.iter().map(|it| it.least), ","));
            self.set("bssplit", list(job.sizes.iter().map(|sizes| split(&sizes.split)), ","));
        }
        self.set("ba", list([0, 1].map(|direction| job.step(direction)), ","));
        self.set("norandommap", u8::from(job.is_random && !job.uses_map()));
        self.set("randrepeat", u8::from(job.is_repeatable));
        self.set_some("randseed", job.seed);
        self.set_some(
            "io_size",
            job.io_size.map(|it| match it {
                Amount::Bytes(bytes) => bytes.to_string(),
                Amount::Percent(percent) => format!("{percent}%"),
            }),
        );
        self.set_some("number_ios", job.number_ios);
        self.set("loops", job.loops);
    }

    fn add_times(&mut self, job: &Job) {
        let micros = |time: Duration| format!("{}us", time.as_micros());
        self.set_some("runtime", job.runtime.map(micros));
        self.set("time_based", u8::from(job.time_based));
        self.set("ramp_time", micros(job.ramp_time));
        self.set("startdelay", list([job.startdelay.0, job.startdelay.1].map(micros), "-"));
        self.set("rate", list(job.rate, ","));
        self.set("rate_iops", list(job.rate_iops, ","));
        self.set("rate_process", if job.is_poisson { "poisson" } else { "linear" });
        self.set("thinktime", job.thinktime.as_micros());
    }
}

fn list(items: impl IntoIterator<Item = impl Display>, separator: &str) -> String {
    Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(separator)
}

fn split(entries: &[(u64, u64)]) -> String {
    list(entries.iter().map(|(value, share)| format!("{value}/{share}")), ":")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::load::plan_of;

    fn copy_of(options: &str) -> String {
        let plan = plan_of(options);
        job_file(plan.sequences().next().unwrap(), 2)
    }

    #[test]
    fn no_text_of_a_job_reaches_fio_but_its_hints() {
        let copy = copy_of(
            "name=mine]\n[mine description=mine directory=/mine filename=/mine/a:../mine size=1m \
             write_lat_log=/mine mem=mmap:/mine hipri=1\nmine ioengine=io_uring fixedbufs",
        );
        assert!(!copy.contains("mine"), "{copy}");
        assert!(
            copy.contains("\nfilename=0/f0:1/f1\n") && copy.contains("\nfixedbufs=1\n"),
            "{copy}"
        );
    }

    #[test]
    fn fio_reads_no_holes() {
        for (writer, layouts) in
            [("rw=randwrite", 0), ("rw=write io_size=4k", 1), ("rw=randwrite norandommap", 1)]
        {
            let jobs =
                format!("filename=f size=1m direct=1 stonewall name=w {writer} name=r name=again");
            assert_eq!(copy_of(&jobs).matches("[layout]").count(), layouts, "{writer}");
        }
    }
}
