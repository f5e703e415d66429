//! Job files and command lines, as sections of settings that know where they were written.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

/// The most text in a job file, with all that it includes.
pub const MAX_TEXT_BYTES: usize = 1 << 20;
const MAX_INCLUDE_DEPTH: usize = 8;
const MAX_LINE_BYTES: usize = 8192;

/// All that a job file can ask of the world outside it.
pub trait Surroundings {
    /// Where the file is that `from` includes as `name`, and its contents.
    fn include(&self, from: &Path, name: &str) -> Result<(PathBuf, Vec<u8>)>;
    /// Where fio would put this file. Anything but a regular file, or room for one, is an error.
    fn locate(&self, path: &Path) -> Result<Location>;
    /// The regular files under a directory, at any depth.
    fn files_under(&self, directory: &Path) -> Result<Vec<PathBuf>>;
    fn variable(&self, name: &str) -> Option<String>;
    /// `$pagesize`, `$mb_memory` and `$ncpus`, with their values.
    fn keywords(&self) -> [(&'static str, u64); 3];
}

#[derive(Clone, Debug, Default)]
pub struct Location {
    /// The same for each way to spell the file's name.
    pub path: PathBuf,
    /// 0 if there is no file yet.
    pub size: u64,
    /// The nearest directory above it that exists, and a number for that one's filesystem.
    pub folder: PathBuf,
    pub filesystem: u64,
}

#[derive(Clone, Debug)]
pub struct Setting {
    pub name: String,
    /// A bare flag has none.
    pub value: Option<String>,
    /// Such as `job.fio:12`.
    pub origin: String,
}

#[derive(Clone, Debug)]
pub struct Section {
    pub name: String,
    pub origin: String,
    pub settings: Vec<Setting>,
}

impl Section {
    pub fn is_global(&self) -> bool {
        self.name.starts_with("global")
    }
}

/// Each `name` starts a section, and what comes before the first is global.
pub fn sections_of_options(options: Vec<(String, Option<String>)>) -> Vec<Section> {
    let origin = || "the command line".to_owned();
    let section = |name| Section { name, origin: origin(), settings: Vec::new() };
    let (mut sections, mut current) = (Vec::new(), section("global".to_owned()));
    for (name, value) in options {
        if name == "name" {
            let next = section(value.clone().unwrap_or_default());
            sections.push(std::mem::replace(&mut current, next));
        }
        current.settings.push(Setting { name, value, origin: origin() });
    }
    sections.push(current);
    sections
}

pub fn sections_of_file(
    path: &Path,
    contents: &[u8],
    surroundings: &dyn Surroundings,
) -> Result<Vec<Section>> {
    let mut reader = Reader { surroundings, sections: Vec::new(), bytes_read: 0 };
    reader.read(path, contents, 0)?;
    // In a file, unlike on the command line, a directory applies to the filenames before it too.
    let sort = |it: &mut Section| it.settings.sort_by_key(|setting| setting.name != "directory");
    reader.sections.iter_mut().for_each(sort);
    Ok(reader.sections)
}

struct Reader<'a> {
    surroundings: &'a dyn Surroundings,
    sections: Vec<Section>,
    bytes_read: usize,
}

impl Reader<'_> {
    fn read(&mut self, path: &Path, contents: &[u8], depth: usize) -> Result<()> {
        let file = path.to_string_lossy().escape_debug().to_string();
        self.bytes_read += contents.len();
        ensure!(self.bytes_read <= MAX_TEXT_BYTES, "{file}: a job file has at most 1 MiB of text");
        ensure!(!contents.contains(&0), "{file}: it is UTF-16 or binary; save it as UTF-8");
        // Comments may be in any encoding.
        let text = String::from_utf8_lossy(contents).replace("\r\n", "\n");
        for (index, line) in text.split(['\n', '\r']).enumerate() {
            let line = line.split([';', '#']).next().unwrap_or_default();
            let line = line.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
            if !line.is_empty() {
                let origin = format!("{file}:{}", index + 1);
                self.read_line(line, &origin, path, depth).context(origin)?;
            }
        }
        Ok(())
    }

    fn read_line(&mut self, line: &str, origin: &str, path: &Path, depth: usize) -> Result<()> {
        ensure!(line.len() <= MAX_LINE_BYTES, "the line is over {MAX_LINE_BYTES} bytes long");
        ensure!(!line.contains('\u{fffd}'), "the line is not UTF-8; save the file as UTF-8");
        let origin = origin.to_owned();
        if let Some(header) = line.strip_prefix('[') {
            ensure!(depth == 0, "an included file cannot start a section");
            let name = header.strip_suffix(']').context("a section's name must end with ]")?.trim();
            ensure!(!name.is_empty(), "the section has no name");
            ensure!(
                name == "global" || !name.eq_ignore_ascii_case("global"),
                "to fio, [{name}] is a job; write [global], or give the job another name"
            );
            self.sections.push(Section { name: name.to_owned(), origin, settings: Vec::new() });
            return Ok(());
        }
        let Some(section) = self.sections.last_mut() else {
            bail!("{line:?} comes before any section, such as [global]");
        };
        if let Some((word, name)) = line.split_once(char::is_whitespace)
            && word.eq_ignore_ascii_case("include")
        {
            ensure!(depth < MAX_INCLUDE_DEPTH, "includes nest at most {MAX_INCLUDE_DEPTH} deep");
            let (path, contents) = self.surroundings.include(path, name.trim_start())?;
            return self.read(&path, &contents, depth + 1);
        }
        let (name, value) = match line.split_once('=') {
            Some((name, value)) => (name.trim_end(), Some(value.trim_start().to_owned())),
            None => (line, None),
        };
        section.settings.push(Setting { name: name.to_ascii_lowercase(), value, origin });
        Ok(())
    }
}

/// Replaces each `${VARIABLE}` and keyword. A variable that is not set is empty, as in fio, and is
/// passed to `unset`.
pub(super) fn expand(
    value: &str,
    surroundings: &dyn Surroundings,
    mut unset: impl FnMut(&str),
) -> Result<String> {
    let (mut expanded, mut rest) = (String::new(), value);
    while let Some((before, after)) = rest.split_once("${") {
        let (name, after) = after.split_once('}').context("a ${ has no }")?;
        expanded += before;
        match surroundings.variable(name) {
            Some(value) => expanded += &value,
            None => unset(name),
        }
        ensure!(expanded.len() <= MAX_LINE_BYTES, "the value is over {MAX_LINE_BYTES} bytes long");
        rest = after;
    }
    expanded += rest;
    if !expanded.contains('$') {
        return Ok(expanded);
    }
    let replace =
        |text: String, (keyword, value): (&str, u64)| text.replace(keyword, &value.to_string());
    let replaced = surroundings.keywords().into_iter().fold(expanded.clone(), replace);
    // With a keyword, arithmetic needs no parentheses.
    let is_arithmetic = replaced != expanded
        && replaced.starts_with(|c: char| c.is_ascii_digit() || c == '(')
        && replaced.contains(['+', '-', '*', '/']);
    Ok(if is_arithmetic { format!("({replaced})") } else { replaced })
}
