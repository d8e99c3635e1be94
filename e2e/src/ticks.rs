//! Tasks that log their own activity, which is evidence that owes nothing to the operator.
//!
//! Every kind node shares the host's kernel, so `/proc/uptime` is one clock for all tasks and for the test.

use std::{collections::BTreeMap, fs};

use serde_json::{Value, json};

use crate::{objects::IMAGE, root, until};

/// Each attempt's ticks, in seconds of uptime.
pub type Log = BTreeMap<u32, Vec<f64>>;

pub const TICKS_PER_SECOND: usize = 10;

pub fn uptime() -> f64 {
    fs::read_to_string("/proc/uptime").unwrap().split(' ').next().unwrap().parse().unwrap()
}

#[derive(Clone)]
pub struct Ticks {
    /// The name of a folder of its own in `target/ticks`.
    folder: String,
}

impl Ticks {
    pub fn new(folder: &str) -> Self {
        fs::create_dir_all(root().join("target/ticks").join(folder)).unwrap();
        Self { folder: folder.into() }
    }

    /// Works for this many seconds, or until [`Self::finish`], and outputs its attempt number as `by`.
    pub fn command(seconds: usize) -> Value {
        let total = seconds * TICKS_PER_SECOND;
        let script = format!(
            r#"i=0; log="/ticks/$EVENKEEL_TASK$EVENKEEL_ITEM"
            while [ $i -lt {total} ] && [ ! -e "$log-finish" ]; do
              read now _ </proc/uptime; echo $now >>"$log.$EVENKEEL_ATTEMPT"
              sleep 0.1; i=$((i + 1)); echo $((i * 100 / {total}))% >"$EVENKEEL_PROGRESS"
            done
            echo by=$EVENKEEL_ATTEMPT >"$EVENKEEL_OUTPUT""#
        );
        json!(["sh", "-c", script])
    }

    /// Like [`Self::command`], beside `process_count` busy loops that also log ticks.
    pub fn busy_command(seconds: usize, process_count: usize) -> Value {
        let script = format!(
            r#"for process in $(seq {process_count}); do
              while :; do
                n=0; while [ $n -lt 1000 ]; do n=$((n + 1)); done
                read now _ </proc/uptime; echo $now >>"/ticks/$EVENKEEL_TASK$EVENKEEL_ITEM.$EVENKEEL_ATTEMPT"
              done &
            done
            {}"#,
            Self::command(seconds)[2].as_str().expect("the third argument is the script")
        );
        json!(["sh", "-c", script])
    }

    /// A pod spec that mounts the folder, and prefers a node if one is given.
    pub fn pod_spec(&self, preferred_node: Option<&str>) -> Value {
        let preference = preferred_node.map(|node| {
            json!({"weight": 1, "preference": {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}})
        });
        json!({
            "affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preference.as_slice()}},
            "volumes": [{"name": "ticks", "hostPath": {"path": format!("/ticks/{}", self.folder)}}],
            "containers": [{"name": "main", "image": IMAGE, "volumeMounts": [{"name": "ticks", "mountPath": "/ticks"}]}],
        })
    }

    /// Lets every attempt of the task end with success at its next tick.
    pub fn finish(&self, task: &str) {
        fs::write(self.path().join(format!("{task}-finish")), "").unwrap();
    }

    pub fn read(&self, task: &str) -> Log {
        let attempt = |entry: fs::DirEntry| {
            let number = entry.file_name().to_str()?.strip_prefix(task)?.strip_prefix('.')?.parse().ok()?;
            let text = fs::read_to_string(entry.path()).ok()?;
            let mut ticks: Vec<f64> = text.lines().filter_map(|line| line.parse().ok()).collect();
            // Several processes of one attempt may append to the file.
            ticks.sort_by(f64::total_cmp);
            (!ticks.is_empty()).then_some((number, ticks))
        };
        fs::read_dir(self.path()).unwrap().flatten().filter_map(attempt).collect()
    }

    /// Waits for an attempt other than `not` to tick after `moment`, and returns its number and that tick.
    pub async fn until_tick(&self, task: &str, not: u32, moment: f64) -> (u32, f64) {
        until("another attempt runs", async || first_tick(&self.read(task), not, moment)).await
    }

    fn path(&self) -> std::path::PathBuf {
        root().join("target/ticks").join(&self.folder)
    }
}

pub fn first_tick(log: &Log, not: u32, moment: f64) -> Option<(u32, f64)> {
    let others = log.iter().filter(|(number, _)| **number != not);
    let firsts = others.filter_map(|(number, ticks)| Some((*number, *ticks.iter().find(|tick| **tick > moment)?)));
    firsts.min_by(|a, b| a.1.total_cmp(&b.1))
}

/// The most seconds by which an attempt ticked on after a later one had started.
pub fn overlap(log: &Log) -> f64 {
    let pairs = log.iter().flat_map(|(a, earlier)| log.range(a + 1..).map(move |(_, later)| (earlier, later)));
    pairs.map(|(earlier, later)| earlier[earlier.len() - 1] - later[0]).fold(0.0, f64::max)
}
