//! Benchmarks in fio's terms: [`job`] files become a plan, which is [`run`] on temporary stores, for
//! one of fio's [`report`]s or to [`compare`] with fio itself. A [`trace`] is replayed on a cache instead.

pub mod arguments;
pub mod compare;
pub mod job;
pub mod load;
pub mod place;
pub mod report;
pub mod run;
pub mod signals;
pub mod trace;
