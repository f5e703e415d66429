//! fio's command line, which takes one dash or two and any unambiguous start of a name.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, Result, bail};
use clap::Command;

use super::job::names::{self, EXTRAS, FLAGS, LOGS, is_among};

/// The hidden flag whose values are the job options, in their order.
pub const JOB_OPTION: &str = "job-option";

/// The flags that fio lacks. They never make a start of one of its names ambiguous.
const OUR_FLAGS: &str = "trace compare rounds report config dir shards memory disk-quota io";

const LETTERS: &str = "h=help v=version V=terse-version m=minimal o=output F=output-format \
    x=section r=readonly e=eta";

/// Spells the arguments of `bench` as its `command` takes them.
pub fn normalize(
    arguments: impl IntoIterator<Item = OsString>,
    command: &Command,
) -> Result<Vec<OsString>> {
    let (mut arguments, mut normal) = (arguments.into_iter().peekable(), Vec::new());
    while let Some(argument) = arguments.next() {
        let bytes = argument.as_bytes();
        let option = bytes.strip_prefix(b"--").or(bytes.strip_prefix(b"-"));
        let Some(option) = option.filter(|it| !it.is_empty()) else {
            normal.push(argument.clone());
            normal.extend(arguments.by_ref().take(if argument == "--" { usize::MAX } else { 0 }));
            continue;
        };
        let mut parts = option.splitn(2, |&byte| byte == b'=');
        let name = resolve(&String::from_utf8_lossy(parts.next().unwrap_or_default()), command)?;
        let mut value = parts.next().map(|it| std::ffi::OsStr::from_bytes(it).to_owned());
        let flag = command.get_arguments().find(|flag| flag.get_long() == Some(name));
        let needs_value = match flag {
            Some(flag) => flag.get_action().takes_values() && !flag.is_require_equals_set(),
            None => !is_among(name, FLAGS),
        };
        if value.is_none() && is_among(name, LOGS) {
            value = arguments.next_if(|next| !next.as_bytes().starts_with(b"-"));
        } else if value.is_none() && needs_value {
            value = Some(arguments.next().with_context(|| format!("--{name} needs a value"))?);
        }
        let prefix = if flag.is_some() { String::new() } else { format!("{JOB_OPTION}=") };
        let mut spelled = OsString::from(format!("--{prefix}{name}"));
        spelled.extend(value.into_iter().flat_map(|value| ["=".into(), value]));
        normal.push(spelled);
    }
    Ok(normal)
}

/// The main name of the option that `given` stands for.
fn resolve<'a>(given: &str, command: &'a Command) -> Result<&'a str> {
    let letter = LETTERS.split(' ').find_map(|it| it.strip_prefix(given)?.strip_prefix('='));
    let flags =
        command.get_arguments().filter(|it| !it.is_hide_set()).filter_map(|it| it.get_long());
    let matching = Vec::from_iter(
        flags.chain(names::all().map(|it| -> &'a str { it })).filter(|it| it.starts_with(given)),
    );
    if let Some(name) = letter.or(matching.iter().copied().find(|&it| it == given)) {
        return Ok(names::canonical(name));
    }
    let (ours, fios): (BTreeSet<_>, BTreeSet<_>) = matching
        .into_iter()
        .map(names::canonical)
        .partition(|it| is_among(it, OUR_FLAGS) || is_among(it, EXTRAS));
    match Vec::from_iter(if fios.is_empty() { ours } else { fios })[..] {
        [] => bail!("no option is known as {given:?}; see --help"),
        [only] => Ok(only),
        ref several => bail!("the option {given:?} is ambiguous: {}", several.join(", ")),
    }
}
