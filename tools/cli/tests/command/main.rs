//! The `ferrule` program, run as a user would, from a folder of its own.

mod allocators;
mod charts;
mod doctor;
mod jobs;
mod lint;
#[path = "../../../../cuda-test-utils/tests/trace/pickler.rs"]
mod pickler;
mod replay;

use std::fs;
use std::process::Command;

use pickler::MIB;
use rstest::{fixture, rstest};
use serde_json::Value;
use tempfile::TempDir;

const SNAPSHOT: &[u8] =
    include_bytes!("../../../../cuda-test-utils/tests/trace/pickles/protocol-4.pickle");
/// It peaks at 70 MiB, in its second step.
const TRACE: &str = "action,id,bytes,stream,tag\nalloc,0,41943040,0,weights\n\
    alloc,1,31457280,0,scratch\nfree,1,,0\nalloc,2,10485760,1,cache\n";

struct Folder(TempDir);

#[derive(Debug)]
struct Ran {
    code: i32,
    out: String,
    err: String,
}

#[fixture]
fn folder() -> Folder {
    let folder = Folder(tempfile::tempdir().unwrap());
    folder.write("job.csv", TRACE);
    folder.write("torch.pickle", SNAPSHOT);
    folder
}

impl Folder {
    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(name), content).unwrap();
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_ferrule"));
        command.args(arguments.split(' ')).current_dir(&self.0);
        command
    }

    fn run(&self, arguments: &str) -> Ran {
        let output = self.command(arguments).output().unwrap();
        let [out, err] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
        Ran { code: output.status.code().unwrap(), out, err }
    }

    /// The one object that a successful command prints.
    fn json(&self, arguments: &str) -> Value {
        let ran = self.run(arguments);
        assert_eq!((ran.code, &*ran.err), (0, ""), "{ran:?}");
        serde_json::from_str(&ran.out).unwrap()
    }
}

#[rstest]
#[case("--version", 0, env!("CARGO_PKG_VERSION"))]
#[case("--help", 0, "Exit status")]
#[case("replay --help", 0, "--find-cap")]
#[case("lint --help", 0, "uncapped-pool-ok")]
#[case("doctor --help", 0, "--json")]
#[case("mend", 2, "Usage")]
#[case("replay", 2, "<FILE>")]
fn it_explains_itself(
    folder: Folder,
    #[case] arguments: &str,
    #[case] code: i32,
    #[case] part: &str,
) {
    let ran = folder.run(arguments);
    let text = if code == 0 { &ran.out } else { &ran.err };
    assert!(ran.code == code && text.contains(part), "{ran:?}");
}
