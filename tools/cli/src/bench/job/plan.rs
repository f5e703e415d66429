//! From sections to what runs: jobs, their instances, and the stages that stonewalls divide.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use super::files::Files;
use super::names::{self, is_among};
use super::options::{self, MAX_INSTANCES, in_directory};
use super::stage::Stages;
use super::syntax::{Location, Section, Setting, Surroundings, expand};
use super::values::Value;
use super::{Callers, Instance, IoEngine, Job, Level, Stage};

const MAX_IN_FLIGHT: u64 = 1 << 18;
const MAX_THREADS: u64 = 4096;
const MAX_LINE: u64 = 64 << 20;
const MAX_ERRORS: usize = 20;

/// The options that a stream job heeds.
const STREAM_OPTIONS: &str = "name description rw bs size directory ioengine numjobs stonewall \
    wait_for new_group group_reporting exitall runtime time_based ramp_time startdelay rate \
    rate_iops sync percentile_list clat_percentiles lat_percentiles write_bw_log write_iops_log \
    write_lat_log write_hist_log log_avg_msec log_hist_msec log_hist_coarseness per_job_logs \
    log_window_value log_offset log_prio log_issue_time log_alternate_epoch stats disk_util \
    unified_rw_reporting continue_on_error bwavgtime iopsavgtime exit_what steadystate \
    steadystate_duration steadystate_ramp_time steadystate_check_interval rate_min rate_iops_min \
    rate_cycle kb_base persistent batch_interval block_interval";

#[derive(Debug, Default, PartialEq)]
pub struct Plan {
    pub stages: Vec<Stage>,
    /// As they were written.
    pub global_options: Vec<(String, String)>,
    /// What has no effect, or another than it has in fio.
    pub notes: Vec<String>,
}

/// A job as far as it has been read.
#[derive(Clone)]
struct Draft {
    job: Job,
    kb_base: u64,
    /// The last of each name, with its value expanded.
    settings: Vec<Arc<Setting>>,
}

struct Planner<'a> {
    surroundings: &'a dyn Surroundings,
    plan: Plan,
    files: Files,
    /// The instances of each stage, with their directories, and the first section of the stage.
    waiting: Vec<(Vec<(Instance, Location)>, &'a Section)>,
    errors: Vec<String>,
    noted: HashSet<String>,
}

impl Plan {
    /// `sources` are the command line and then each file, whose jobs wait for those before them.
    /// If any sections are `chosen`, the others are skipped. The error lists what is wrong.
    pub fn new(
        sources: &[Vec<Section>],
        chosen: &[String],
        surroundings: &dyn Surroundings,
    ) -> Result<Self> {
        for name in chosen {
            let exists = sources.iter().flatten().any(|section| section.name == *name);
            ensure!(exists, "--section: there is no section {name:?}");
        }
        let (plan, files, waiting, errors, noted) = Default::default();
        let mut planner = Planner { surroundings, plan, files, waiting, errors, noted };
        let drafts = planner.read(sources, chosen)?;
        ensure!(planner.errors.is_empty(), "{}", planner.errors.join("\n"));
        ensure!(!drafts.is_empty(), "there is no job: add a section such as [job], or --name");

        let about = |section: &Section| format!("{}: job {:?}", section.origin, section.name);
        for (section, draft) in drafts {
            planner.add(section, draft).with_context(|| about(section))?;
        }
        let mut stages = Stages::default();
        for (instances, section) in std::mem::take(&mut planner.waiting) {
            stages.add(instances, &planner.files.list).with_context(|| about(section))?;
        }
        stages.list.iter().for_each(|stage| planner.note_levels(stage));
        Ok(Self { stages: stages.list, ..planner.plan })
    }

    pub fn instances(&self) -> impl Iterator<Item = &Instance> {
        self.stages.iter().flat_map(|stage| &stage.instances)
    }

    pub fn jobs(&self) -> impl Iterator<Item = &Job> {
        self.instances().filter(|instance| instance.copy == 0).map(|instance| &*instance.job)
    }

    /// The runs of stages that have the same blocks in the same stores.
    pub fn sequences(&self) -> impl Iterator<Item = &[Stage]> {
        self.stages.chunk_by(|one, next| !one.files.is_empty() && one.has_same_stores_as(next))
    }
}

impl<'a> Planner<'a> {
    fn read<'s>(
        &mut self,
        sources: &'s [Vec<Section>],
        chosen: &[String],
    ) -> Result<Vec<(&'s Section, Draft)>> {
        let mut given = Draft { job: Job::new(), kb_base: 1024, settings: Vec::new() };
        let (mut drafts, mut instances) = (Vec::new(), 0);
        for (index, sections) in sources.iter().enumerate() {
            let (mut global, earlier_jobs) = (given.clone(), drafts.len());
            for section in sections {
                if section.is_global() {
                    self.apply(&mut global, section);
                } else if chosen.is_empty() || chosen.contains(&section.name) {
                    let mut draft = global.clone();
                    draft.job.name = section.name.clone();
                    draft.job.stonewall |= index > 1 && drafts.len() == earlier_jobs;
                    self.apply(&mut draft, section);
                    instances += draft.job.numjobs;
                    ensure!(instances <= MAX_INSTANCES, "there are over {MAX_INSTANCES} jobs");
                    drafts.push((section, draft));
                }
            }
            self.plan.global_options = global.written();
            if index == 0 {
                given = global;
            }
        }
        Ok(drafts)
    }

    fn apply(&mut self, draft: &mut Draft, section: &Section) {
        let (bases, others): (Vec<_>, _) =
            section.settings.iter().partition(|setting| setting.name == "kb_base");
        for setting in bases.into_iter().chain::<Vec<_>>(others) {
            if let Err(error) = self.apply_one(draft, setting)
                && self.errors.len() < MAX_ERRORS
            {
                self.errors.push(format!("{}: {error:#}", quote(setting)));
            }
        }
    }

    fn apply_one(&mut self, draft: &mut Draft, setting: &Setting) -> Result<()> {
        let (name, written) = (names::canonical(&setting.name), setting.value.as_deref());
        let text = expand(written.unwrap_or_default(), self.surroundings, |variable| {
            self.note(format!("{}: {variable:?} is not set, so it is empty", quote(setting)));
        })?;
        ensure!(written.is_none() || !text.is_empty() || name == "description", "it has no value");
        let value = Value { text: &text, kb_base: draft.kb_base };
        if let Some(reason) = options::apply(&mut draft.job, name, value, self.surroundings)? {
            self.note(format!("{} has no effect: {reason}", quote(setting)));
        }
        if name == "kb_base" {
            draft.kb_base = value.number()?;
        }
        let applied = Setting { name: name.to_owned(), value: Some(text), ..setting.clone() };
        draft.settings.retain(|earlier| earlier.name != name);
        draft.settings.push(applied.into());
        Ok(())
    }

    fn add(&mut self, section: &'a Section, mut draft: Draft) -> Result<()> {
        self.settle(&mut draft)?;
        // As in fio, it holds for every job from here on.
        let last = self.waiting.last().and_then(|stage| stage.0.last());
        draft.job.exitall |= last.is_some_and(|it| it.0.job.exitall);
        let mut options = draft.written();
        let is_own = |name: &str| section.settings.iter().any(|it| it.name == name);
        options.retain(|option| is_own(&option.0) || !self.plan.global_options.contains(option));
        let job = Arc::new(Job { options, ..draft.job });

        let previous = self.waiting.last().map_or(&[][..], |stage| &stage.0);
        let starts_group = usize::from(job.stonewall || job.new_group);
        let last = previous.last().map(|last| (last.0.number + 1, last.0.group + starts_group));
        let (first, group) = last.unwrap_or((1, 0));
        let joins =
            !job.stonewall && previous.first().is_some_and(|it| it.0.job.wait_for == job.wait_for);
        if !joins && !job.stonewall {
            let awaits = |it: &(Instance, _)| Some(&it.0.job.name) == job.wait_for.as_ref();
            ensure!(
                previous.iter().all(awaits) && previous.is_empty() == job.wait_for.is_none(),
                "jobs run in stages, so wait_for must name the job just before, which runs alone, \
                 and the jobs after it must wait too"
            );
        }
        let joined = if joins { self.waiting.pop() } else { None };
        let (mut stage, first_section) = joined.unwrap_or((Vec::new(), section));
        let is_stream = |job: &Job| job.ioengine == IoEngine::Stream;
        for (Instance { job: other, .. }, _) in &stage {
            ensure!(
                !(is_stream(&job) && is_stream(other)),
                "an engine runs one stream job at a time; add stonewall"
            );
            ensure!(
                job.priorities == other.priorities,
                "the store's shards work for all jobs at once, so those cannot differ in priority"
            );
        }
        for copy in 0..job.numjobs as usize {
            let extents = match job.ioengine {
                IoEngine::Stream => Vec::new(),
                _ => self.files.assign(&job, (&section.name, copy as u64), self.surroundings)?,
            };
            let directory = match job.uses_blocks() {
                true => Location::default(),
                false => self
                    .surroundings
                    .locate(&in_directory(job.directories.first(), "blockyard-bench-"))?,
            };
            let (job, number, places) = (job.clone(), first + copy, BTreeSet::new());
            let instance = Instance { job, copy, number, group, extents, places, lays_out: false };
            stage.push((instance, directory));
        }
        let in_flight = |counts: fn(&Job) -> bool| -> u64 {
            stage.iter().filter(|it| counts(&it.0.job)).map(|it| it.0.job.depth()).sum()
        };
        ensure!(
            in_flight(|_| true) <= MAX_IN_FLIGHT,
            "over {MAX_IN_FLIGHT} operations are in flight"
        );
        let threads = in_flight(|job| job.callers() == Callers::Threads);
        ensure!(threads <= MAX_THREADS, "its callers need over {MAX_THREADS} threads");
        self.waiting.push((stage, first_section));
        Ok(())
    }

    /// Refuses options that contradict each other, and notes those that others make idle.
    fn settle(&mut self, Draft { job, settings, .. }: &mut Draft) -> Result<()> {
        let mut note_idle = |is_idle: &dyn Fn(&str) -> bool, reason: &str| {
            for setting in settings.iter().filter(|setting| is_idle(&setting.name)) {
                self.note(format!("{} has no effect: {reason}", quote(setting)));
            }
        };
        if job.time_based && job.runtime.is_none() {
            job.time_based = false;
            note_idle(&|name| name == "time_based", "there is no runtime");
        }
        if job.rate != [0; 2] && job.rate_iops != [0; 2] {
            bail!("rate and rate_iops exclude each other");
        }
        job.steady_state.check()?;
        job.end_fsync |= job.syncs_on_close;
        if job.ioengine == IoEngine::Stream {
            let is_unheeded = |name: &str| {
                !is_among(name, STREAM_OPTIONS)
                    && (is_among(name, names::APPLIED) || is_among(name, names::EXTRAS))
            };
            note_idle(&is_unheeded, "the job is a stream");
            ensure!(job.rw() == "write", "a stream job needs rw=write");
            ensure!(job.least_size() == job.most_size(), "a stream's lines have one size, its bs");
            ensure!(job.most_size() <= MAX_LINE, "a stream's lines are at most 64 MiB long");
            ensure!(
                job.size_bytes().is_some() || job.time_based,
                "it needs a size, or to be time_based"
            );
            (job.fsync, job.fdatasync, job.end_fsync, job.verify) = (0, 0, false, None);
            (job.callers, job.cpus, job.ramp_size, job.create_only) =
                (None, Vec::new(), None, false);
            return Ok(());
        }
        note_idle(
            &|name| name.ends_with("_interval") && is_among(name, names::EXTRAS),
            "the job is no stream",
        );
        ensure!(
            job.ramp_size.is_none() || job.ramp_time.is_zero(),
            "ramp_size and ramp_time exclude each other"
        );
        if let Some(directory) = job.directories.first()
            && job.filenames.iter().any(|path| !path.starts_with(directory))
        {
            note_idle(&|name| name == "directory", "as in fio, not on a filename before it");
        }
        if job.create_only {
            note_idle(&|name| name == "create_only", "each run lays out what it reads");
        }
        if matches!(job.ioengine, IoEngine::Blocking(_)) && job.iodepth > 1 {
            let reason = format!("with ioengine={}, the depth is 1", job.ioengine.name());
            note_idle(&|name| name == "iodepth", &reason);
        }
        ensure!(
            job.callers() != Callers::Shards || job.cpus.is_empty(),
            "callers=shards run where the shards do, so cpus_allowed cannot apply"
        );
        ensure!(
            job.level != Some(Level::MemoryOnly) || !job.syncs(),
            "memory-only blocks cannot be synced"
        );
        Ok(())
    }

    fn note_levels(&mut self, stage: &Stage) {
        for Instance { job, extents, .. } in &stage.instances {
            let mut levels = extents.iter().map(|it| stage.files[it.file].level);
            if job.level.is_none() && levels.any(|it| (it == Level::DiskOnly) != job.direct) {
                self.note(format!(
                    "direct={} has no effect on job {:?}: another job sets its file's level",
                    u8::from(job.direct),
                    job.name
                ));
            }
        }
    }

    fn note(&mut self, note: String) {
        if self.noted.insert(note.clone()) {
            self.plan.notes.push(note);
        }
    }
}

impl Draft {
    fn written(&self) -> Vec<(String, String)> {
        let pair = |it: &Arc<Setting>| (it.name.clone(), it.value.clone().unwrap_or_default());
        self.settings.iter().map(pair).collect()
    }
}

/// Such as `job.fio:3: bs=4k`.
fn quote(Setting { name, value, origin }: &Setting) -> String {
    let value = value.as_ref().filter(|it| !it.is_empty()).map(|it| format!("={it}"));
    let written = format!("{name}{}", value.unwrap_or_default());
    format!("{origin}: {}", String::from_iter(written.chars().take(80)).escape_debug())
}
