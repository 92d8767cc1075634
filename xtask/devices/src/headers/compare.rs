//! Turning claims about a folder of C headers into assertions that a compiler checks.

use std::{
    collections::BTreeMap,
    env, fmt, fs,
    io::Write,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};

use crate::map_on_threads;

/// Where CANN keeps the headers that we need. A function's first declaration counts.
const FOLDERS: [&str; 5] = ["acl", "aclnn", "hccl", "aclnnop", "aclnnop/level2"];

/// `Plain<T>` is `T` without any `const`, which changes between releases and means nothing to the ABI.
const PRELUDE: &str = "
#include <cstddef>
#include <cstdint>
#include <type_traits>
template <class T> struct Strip { using Type = T; };
template <class T> using Plain = typename Strip<typename std::remove_cv<T>::type>::Type;
template <class T> struct Strip<T*> { using Type = Plain<T>*; };
template <class R, class... A> struct Strip<R(A...)> { using Type = Plain<R>(Plain<A>...); };
";

pub enum Claim {
    /// A name, and its type without `const`.
    Function(&'static str, String),
    /// An expression over the runtime's or HCCL's header, and its value.
    Value(&'static str, i64),
}

#[derive(Default)]
pub struct Findings {
    pub agreed: usize,
    /// Each is a line of the compiler's.
    pub disagreements: Vec<String>,
    /// The same, for headers that it could not read.
    pub unreadable: Vec<String>,
    /// Functions that no header has.
    pub undeclared: Vec<&'static str>,
}

impl Findings {
    pub fn is_complete(&self) -> bool {
        self.disagreements.is_empty() && self.unreadable.is_empty() && self.undeclared.is_empty()
    }
}

impl fmt::Display for Findings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} declarations agree", self.agreed)?;
        self.disagreements.iter().try_for_each(|line| write!(f, "\n  DISAGREES: {line}"))?;
        self.unreadable.iter().try_for_each(|line| write!(f, "\n  does not compile: {line}"))?;
        self.undeclared.iter().try_for_each(|name| write!(f, "\n  in no header: {name}"))
    }
}

pub fn compare(include: &Path, claims: &[Claim]) -> Result<Findings> {
    let (headers, mut findings) = (read_headers(include)?, Findings::default());
    // Each header is compiled alone, so that one that does not compile hides no other.
    let mut assertions = BTreeMap::<PathBuf, Vec<String>>::new();
    for claim in claims {
        let (header, subject, condition) = match claim {
            Claim::Function(name, prototype) => match headers.iter().find(|(_, text)| declares(text, name)) {
                Some((path, _)) => {
                    let condition = format!("std::is_same<Plain<decltype({name})>, {prototype}>::value");
                    (path.clone(), format!("{name} as {prototype}"), condition)
                }
                None => {
                    findings.undeclared.push(name);
                    continue;
                }
            },
            Claim::Value(expression, value) => {
                let header =
                    if expression.to_lowercase().contains("hccl") { "hccl/hccl.h" } else { "acl/acl.h" };
                (header.into(), format!("{expression} as {value}"), format!("({expression}) == {value}"))
            }
        };
        assertions
            .entry(header)
            .or_default()
            .push(format!("static_assert({condition}, \"we declare {subject}\");"));
    }
    let units = Vec::from_iter(assertions);
    let errors =
        map_on_threads(&units, usize::MAX, |(header, assertions)| compile(include, header, assertions));
    for ((_, assertions), errors) in units.iter().zip(errors) {
        let (ours, theirs): (Vec<_>, Vec<_>) =
            errors?.into_iter().partition(|line| line.contains("we declare"));
        findings.agreed += if theirs.is_empty() { assertions.len().saturating_sub(ours.len()) } else { 0 };
        findings.disagreements.extend(ours);
        findings.unreadable.extend(theirs.into_iter().take(1));
    }
    Ok(findings)
}

/// Each one's path within `include`, and its text.
fn read_headers(include: &Path) -> Result<Vec<(PathBuf, String)>> {
    let mut headers = Vec::new();
    for folder in FOLDERS {
        let entries = fs::read_dir(include.join(folder)).into_iter().flatten().flatten();
        let mut paths = Vec::from_iter(entries.map(|entry| Path::new(folder).join(entry.file_name())));
        paths.retain(|path| path.extension().is_some_and(|extension| extension == "h"));
        paths.sort();
        let read = |path| Some((fs::read(include.join(&path)).ok()?, path));
        headers.extend(
            paths
                .into_iter()
                .filter_map(read)
                .map(|(text, path)| (path, String::from_utf8_lossy(&text).into())),
        );
    }
    ensure!(!headers.is_empty(), "{} has no headers of CANN", include.display());
    Ok(headers)
}

fn declares(text: &str, name: &str) -> bool {
    text.match_indices(name).any(|(at, _)| {
        let before = text[..at].rsplit('\n').next().unwrap_or_default();
        text[at + name.len()..].trim_start().starts_with('(')
            && !before.ends_with(|last: char| last.is_alphanumeric() || last == '_')
            && !before.trim_start().starts_with(['*', '/'])
    })
}

/// Returns the compiler's errors.
fn compile(include: &Path, header: &Path, assertions: &[String]) -> Result<Vec<String>> {
    let mut command = Command::new(env::var_os("CXX").unwrap_or("c++".into()));
    command.args(["-std=c++17", "-fsyntax-only", "-w", "-I"]).arg(include).env("LC_ALL", "C");
    for folder in FOLDERS {
        command.arg("-I").arg(include.join(folder));
    }
    command.args(["-include", "cstdint", "-include", "cstddef", "-include"]).arg(include.join(header));
    command.args(["-x", "c++", "-"]).stdin(Stdio::piped()).stderr(Stdio::piped());
    let mut compiler = command.spawn().context("starting a C++ compiler; install g++, or name one in CXX")?;
    // A compiler that stops at once has closed its input, and says why below.
    let _ = write!(compiler.stdin.take().expect("a pipe"), "{PRELUDE}{}", assertions.join("\n"));
    let output = compiler.wait_with_output()?;
    let errors = String::from_utf8_lossy(&output.stderr);
    let errors = Vec::from_iter(errors.lines().filter(|line| line.contains("error: ")).map(String::from));
    ensure!(output.status.success() || !errors.is_empty(), "the C++ compiler ended with {}", output.status);
    Ok(errors)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_type_count_or_value_disagrees_and_const_does_not() {
        let include = tempfile::tempdir().unwrap();
        let files = [
            (
                "acl/acl.h",
                "enum { ONE = 1 };\n/* see unwritten(x) */\nint f(const float *const a, int64_t b);",
            ),
            ("aclnnop/broken.h", "unknown g();"),
        ];
        for (path, text) in files {
            let path = include.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, text)).unwrap();
        }
        let function = |name, prototype: &str| Claim::Function(name, prototype.into());
        let right = [function("f", "int32_t(float*, int64_t)"), Claim::Value("ONE", 1)];
        let findings = compare(include.path(), &right).unwrap();
        assert!(findings.is_complete() && findings.agreed == 2, "{findings}");

        let wrong = [
            function("f", "int32_t(float*, int32_t)"),
            function("f", "int32_t(float*)"),
            function("f", "int32_t(int64_t, float*)"),
            Claim::Value("ONE", 2),
            function("unwritten", "void()"),
            function("g", "void()"),
        ];
        let findings = compare(include.path(), &wrong).unwrap();
        let counts = [findings.agreed, findings.disagreements.len(), findings.unreadable.len()];
        assert_eq!((counts, &findings.undeclared[..]), ([0, 4, 1], &["unwritten"][..]), "{findings}");
    }
}
