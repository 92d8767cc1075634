//! `check-headers`: our declarations of CANN against Huawei's own, as a C++ compiler sees them.

mod compare;

pub use compare::Findings;

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use backfuse_ascend::raw::{Declaration, functions::*, types::ASSUMPTIONS};

use self::compare::{Claim, compare};
use xtask::tools::{python_environment, root, run};

/// Huawei's wheel carries the runtime's and HCCL's headers. Their licence keeps them out of this tree.
const WHEEL: &str = "torch-npu==2.15.0.post1";

/// It has the descriptors' functions only as pointer types, in a header that needs all of PyTorch.
const POINTER_TYPES: &str = "third_party/op-plugin/op_plugin/utils/op_api_common_base.h";

#[derive(clap::Args)]
pub struct Options {
    /// The `include` folder of a CANN, to check the operators too [default: the headers in the torch-npu wheel]
    #[arg(long, value_name = "DIR")]
    include: Option<PathBuf>,
}

pub fn run_check(options: &Options) -> Result<()> {
    let findings = options
        .include
        .as_deref()
        .map_or_else(check_wheel, |include| compare(include, &claims(everything())))?;
    println!("headers: {findings}");
    ensure!(findings.is_complete(), "not every declaration agrees with the headers");
    Ok(())
}

/// Against the CANN that `set_env.sh` named. What its libraries lack is never called, and needs no header.
pub fn check_installed() -> Result<Findings> {
    let home =
        env::var_os("ASCEND_HOME_PATH").context("ASCEND_HOME_PATH is not set; source CANN's `set_env.sh`")?;
    let mut claims = claims(everything().filter(|function| function.is_present()));
    if !aclsysGetCANNVersion.is_present() {
        // Its types go when it does.
        let is_its =
            |expression: &str| expression.contains("aclCANNPackage") || expression.contains("PKG_NAME");
        claims.retain(|claim| !matches!(claim, Claim::Value(expression, _) if is_its(expression)));
    }
    compare(&Path::new(&home).join("include"), &claims)
}

fn everything() -> impl Iterator<Item = &'static dyn Declaration> {
    let operators = backfuse_aclnn::operators::declarations().into_iter().flatten();
    [RUNTIME, OPTIONAL, DESCRIPTORS, EXECUTORS, HCCL].concat().into_iter().chain(operators)
}

fn check_wheel() -> Result<Findings> {
    let include = unpack_wheel()?;
    let source = fs::read_to_string(include.join(POINTER_TYPES))?;
    let mut prototypes = String::from("#include \"acl/acl_base.h\"\n");
    for statement in source.split(';').map(str::trim).filter_map(|text| text.strip_prefix("typedef ")) {
        // `R (*_name)(..)` becomes `R name(..)`.
        match statement.split_once("(*_").and_then(|(result, rest)| Some((result, rest.split_once(')')?))) {
            Some((result, (name, parameters))) if DESCRIPTORS.iter().any(|ours| ours.name() == name) => {
                prototypes += &format!("{result} {name}{parameters};\n");
            }
            _ => {}
        }
    }
    let opaque = "struct aclTensor; struct aclScalar; struct aclIntArray; struct aclBoolArray; struct aclTensorList;\n";
    fs::create_dir_all(include.join("aclnn"))?;
    fs::write(include.join("aclnn/descriptors.h"), format!("{opaque}{prototypes}"))?;
    compare(&include, &claims([RUNTIME, OPTIONAL, DESCRIPTORS, HCCL].concat().into_iter()))
}

/// Returns its `include` folder.
fn unpack_wheel() -> Result<PathBuf> {
    let folder = root().join("target").join(WHEEL.replace("==", "-"));
    let (include, done) = (folder.join("torch_npu/include"), folder.join("unpacked"));
    if !done.exists() {
        let tools = python_environment("tools", &["pip"])?;
        run(Command::new(tools.join("pip"))
            .args([
                "download",
                "--quiet",
                "--no-deps",
                "--only-binary=:all:",
                "--python-version=3.11",
                WHEEL,
                "--dest",
            ])
            .arg(&folder))?;
        let script = "import glob, zipfile; wheel = zipfile.ZipFile(*glob.glob('*.whl')); \
                      wheel.extractall(members=[name for name in wheel.namelist() if '/include/' in name])";
        run(Command::new(tools.join("python")).args(["-I", "-c", script]).current_dir(&folder))?;
        fs::write(done, "")?;
    }
    Ok(include)
}

fn claims(functions: impl Iterator<Item = &'static dyn Declaration>) -> Vec<Claim> {
    let values = ASSUMPTIONS.iter().map(|&(expression, value)| Claim::Value(expression, value));
    functions.map(|function| Claim::Function(function.name(), function.prototype())).chain(values).collect()
}
