//! Every option of fio's, by what becomes of it: applied, noted as having no effect, or refused.

use anyhow::{Result, bail, ensure};

pub const APPLIED: &str = "name description rw rw_sequencer percentage_random rwmixread rwmixwrite \
    bs bsrange bssplit ba random_distribution random_generator norandommap randseed randrepeat \
    directory filename filename_format opendir nrfiles openfiles file_service_type size filesize \
    offset offset_increment offset_align file_append io_size number_ios loops overwrite \
    create_only pre_read ioengine iodepth numjobs stonewall wait_for new_group group_reporting \
    exitall exit_what cpus_allowed cpus_allowed_policy cpumask runtime time_based ramp_time \
    ramp_size steadystate steadystate_duration steadystate_ramp_time steadystate_check_interval \
    startdelay rate rate_iops rate_process rate_min rate_iops_min rate_cycle max_latency thinktime \
    thinktime_blocks thinktime_iotime rate_ignore_thinktime direct buffered invalidate fsync \
    fdatasync sync end_fsync fsync_on_close end_syncfs verify do_verify verify_pattern \
    verify_backlog verify_backlog_batch zero_buffers buffer_pattern buffer_compress_percentage \
    buffer_compress_chunk dedupe_percentage percentile_list clat_percentiles lat_percentiles stats \
    disk_util unified_rw_reporting continue_on_error bwavgtime iopsavgtime write_bw_log \
    write_iops_log write_lat_log write_hist_log log_avg_msec log_hist_msec log_hist_coarseness \
    per_job_logs log_window_value log_offset log_prio log_issue_time log_alternate_epoch kb_base";

pub const ENGINES: &str =
    "io_uring libaio aio posixaio sync psync vsync pvsync pvsync2 mmap splice null stream";

/// Our own options.
pub const EXTRAS: &str = "level persistent callers batch_interval block_interval";

/// Options that take a value on the command line only after an `=`.
pub const FLAGS: &str = "time_based norandommap stonewall new_group thread group_reporting exitall \
    exitall_on_error refill_buffers zero_buffers bs_unaligned verify_only fixedbufs registerfiles \
    hipri sqthread_poll userspace_reap persistent warnings-fatal showcmd cmdhelp server crctest \
    memcpytest cpuclock-test merge-blktrace-only";

/// Options whose value is left out if another option, or nothing, comes next.
pub const LOGS: &str = "write_bw_log write_iops_log write_lat_log write_hist_log";

/// Each alias, and the option's main name.
const ALIASES: &str = "readwrite=rw blocksize=bs blocksize_range=bsrange blockalign=ba \
    blocksize_unaligned=bs_unaligned io_limit=io_size fileoffset=offset nr_files=nrfiles \
    timeout=runtime wait_for_previous=stonewall threads=thread allrandrepeat=randrepeat \
    fill_fs=fill_device ratemin=rate_min ratecycle=rate_cycle iomem=mem mem_align=iomem_align \
    iodepth_batch_submit=iodepth_batch iodepth_batch_complete=iodepth_batch_complete_min \
    log_max_value=log_window_value log_unix_epoch=log_alternate_epoch ss=steadystate \
    disable_bw=disable_bw_measurement ss_dur=steadystate_duration ss_ramp=steadystate_ramp_time \
    ss_interval=steadystate_check_interval data_placement=dataplacement \
    fdp_pli_select=plid_select fdp_pli=plids";

pub(super) const HINTS: &str = "iodepth_batch iodepth_batch_complete_min iodepth_batch_complete_max \
    iodepth_low io_submit_mode serialize_overlap fixedbufs registerfiles hipri hipri_percentage \
    sqthread_poll sqthread_poll_cpu nonvectored libaio_vectored force_async nowait uncached \
    userspace_reap thp mem iomem_align hugepage-size softrandommap thinktime_spin fallocate \
    fadvise_hint";

pub(super) const PRIORITIES: &str = "nice prio prioclass priohint";

/// Options that leave the result as it is, by the reason.
const NOTED: [(&str, &str); 14] = [
    ("it tunes fio's own way of doing I/O", HINTS),
    ("jobs that run at once have the same priority", PRIORITIES),
    (
        "every operation is timed, and reported in one form",
        "gtod_reduce gtod_cpu clocksource disable_lat disable_clat disable_slat \
         disable_bw_measurement slat_percentiles significant_figures unit_base eta eta-newline \
         eta-interval debug warnings-fatal",
    ),
    (
        "a job's files are blocks in a temporary store",
        "create_serialize create_fsync create_on_open allow_file_create allow_mounted_write \
         unique_filename unlink unlink_each_loop write_hint aux-path",
    ),
    ("each get and put is atomic", "atomic lockfile"),
    ("all jobs run in one process", "thread comm alloc-size max-jobs"),
    ("a block's bytes depend only on where it is", "refill_buffers scramble_buffers"),
    (
        "dedupe_percentage alone decides which blocks repeat",
        "dedupe_mode dedupe_working_set_percentage dedupe_global",
    ),
    (
        "verify compares every byte with what was written",
        "verify_interval verify_offset verify_pattern_interval verify_async verify_async_cpus \
         verify_dump verify_state_save verify_write_sequence verify_header_seed verify_policy \
         experimental_verify",
    ),
    (
        "any error or wrong byte ends the run",
        "verify_fatal exitall_on_error error_dump ignore_error",
    ),
    ("logs stay in memory until the end", "log_entries log_compression log_compression_cpus"),
    ("fio ignores it too", "verifysort verifysort_nr flow_watermark"),
    (
        "it tunes only what is refused",
        "latency_window latency_percentile latency_run flow_id flow_sleep trim_verify_zero \
         trim_backlog trim_backlog_batch num_range read_iolog_chunked replay_no_stall \
         replay_redirect replay_scale replay_align replay_time_scale replay_skip \
         merge_blktrace_scalars merge_blktrace_iters read_beyond_wp max_open_zones \
         job_max_open_zones ignore_zone_limits zone_reset_threshold zone_reset_frequency \
         recover_zbd_write_error write_zone_remainder zonecapacity spr_num_regions spr_op spr_cs \
         plid_select plids dp_scheme cgroup_nodelete cgroup_weight gpu_dev_id \
         random_sequence_stride",
    ),
    (
        "it is for the commands of a raw device",
        "cmd_type cdb_len md_per_io_size pi_act pi_chk apptag apptag_mask deac read_mode \
         write_mode verify_mode verify_bytchk",
    ),
];

/// Options that would change the result, by the reason that they cannot. Each is accepted with a
/// value after its `=`, which asks for what happens anyway.
const REFUSED: [(&str, &str); 9] = [
    (
        "it needs a raw device, and the figures here are a store's",
        "filetype=none filetype=file zonemode=none zonesize=0 zonerange=0 zoneskip=0 fdp=0 \
         dataplacement=none sprandom=0 trim_percentage=0 block_error_percentiles=0 ioscheduler \
         readfua=0 writefua=0 write_barrier=0",
    ),
    (
        "it needs the file itself, which is never opened",
        "verify_only=0 verify_state_load=0 fill_device=0 sync_file_range",
    ),
    (
        "a file is divided into blocks of one size before its jobs start",
        "bs_unaligned=0 bs_is_seq_rand=0 read_iolog merge_blktrace_file merge-blktrace-only",
    ),
    (
        "the store's shards work for all jobs at once; set it for the whole process",
        "cmdprio_percentage=0 cmdprio cmdprio_class cmdprio_hint cmdprio_bssplit numa_cpu_nodes \
         numa_mem_policy cgroup uid gid",
    ),
    ("the store has its own cache; set its size with --memory", "lockmem=0"),
    (
        "a job's pace is set only by its depth, rate and thinktime",
        "flow=0 latency_target=0 thinkcycles=0 thinktime_blocks_type=complete",
    ),
    (
        "reports and logs are plain text, timed by the wall clock",
        "log_store_compressed=0 inflate-log log_alternate_epoch_clock_id=0 job_start_clock_id=0 \
         write_iolog",
    ),
    (
        "bench runs no other program, and no job on another host",
        "exec_prerun exec_postrun client server daemonize remote-config trigger trigger-file \
         trigger-remote trigger-timeout",
    ),
    (
        "it is a tool of fio's own, or one that fio has dropped",
        "profile showcmd cmdhelp crctest memcpytest cpuclock-test percentage_sequential rwmixcycle \
         latency-log",
    ),
];

/// Every option and alias, some more than once.
pub fn all() -> impl Iterator<Item = &'static str> {
    let tables = NOTED.into_iter().chain(REFUSED).map(|row| row.1);
    [APPLIED, EXTRAS, ALIASES].into_iter().chain(tables).flat_map(names_in)
}

pub fn is_among(name: &str, list: &str) -> bool {
    list.split(' ').any(|it| it == name)
}

/// An option's main name.
pub fn canonical(name: &str) -> &str {
    ALIASES.split(' ').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('=')).unwrap_or(name)
}

/// For an option that is not applied, returns the reason if it has no effect.
pub(super) fn judge(name: &str, value: &str) -> Result<Option<&'static str>> {
    if let Some((reason, _)) = NOTED.iter().find(|row| is_among(name, row.1)) {
        return Ok(Some(reason));
    }
    if let Some((reason, list)) = REFUSED.iter().find(|row| names_in(row.1).any(|it| it == name)) {
        let setting = format!("{name}={}", value.to_ascii_lowercase());
        ensure!(is_among(&setting, list), "this option is not supported: {reason}");
        return Ok(None);
    }
    ensure!(!is_among(name, "dir shards memory io"), "give it on the command line, as --{name}");
    bail!("no such option is known")
}

fn names_in(list: &str) -> impl Iterator<Item = &str> {
    list.split(' ').filter_map(|it| it.split('=').next())
}
