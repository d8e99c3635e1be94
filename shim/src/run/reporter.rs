//! Sends the latest report to the operator: every second, and at once when it has news.

use std::{
    fs,
    net::SocketAddr,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::{Path, PathBuf},
    sync::mpsc::{self, Receiver, RecvTimeoutError, Sender},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use evenkeel_shim::{
    protocol::{Activity, HEARTBEAT, REPORT_PATH, Reply, Report},
    settings::{OPERATOR_FILE, TOKEN_FILE},
};
use rustix::event::{EventfdFlags, eventfd};
use ureq::Agent;

/// News is usually followed by orders, so the next report comes this soon, and the pause then grows by half each time.
const HURRY: Duration = Duration::from_millis(20);
/// The operator's Service also leads to the replica that does not lead, and for a while to a dead one. A shim that
/// lands there must get several more tries before it counts as silent.
const RETRY: Duration = Duration::from_millis(200);
const CONNECT_TIMEOUT: Duration = Duration::from_millis(400);
const REPLY_TIMEOUT: Duration = Duration::from_millis(1500);

pub struct ReceivedReply {
    pub reply: Reply,
    /// Whether the report that it answers carried the verdict.
    pub acknowledges_verdict: bool,
}

pub struct Reporter {
    updates: Sender<Report>,
    latest: Option<Report>,
    replies: Receiver<ReceivedReply>,
    /// An eventfd that is readable while `replies` is not empty.
    reply_event: OwnedFd,
}

impl Reporter {
    pub fn spawn(control_directory: PathBuf) -> Result<Self> {
        let (updates, update_receiver) = mpsc::channel();
        let (reply_sender, replies) = mpsc::channel();
        let reply_event = eventfd(0, EventfdFlags::NONBLOCK | EventfdFlags::CLOEXEC)?;
        let event_writer = reply_event.try_clone()?;
        let deliver_reply = move |reply| {
            // Both fail only once the main loop has ended.
            let _ = reply_sender.send(reply);
            let _ = rustix::io::write(&event_writer, &1_u64.to_ne_bytes());
        };
        thread::spawn(move || keep_reporting(&control_directory, &update_receiver, deliver_reply));
        Ok(Self { updates, latest: None, replies, reply_event })
    }

    pub fn receive_replies(&self) -> Vec<ReceivedReply> {
        // Resets the eventfd, and fails if it is not set.
        let _ = rustix::io::read(&self.reply_event, &mut [0; 8]);
        self.replies.try_iter().collect()
    }

    pub fn update(&mut self, report: Report) {
        if self.latest.as_ref() != Some(&report) {
            let _ = self.updates.send(report.clone());
            self.latest = Some(report);
        }
    }
}

impl AsFd for Reporter {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.reply_event.as_fd()
    }
}

fn keep_reporting(control_folder: &Path, updates: &Receiver<Report>, deliver_reply: impl Fn(ReceivedReply)) {
    let agent = agent();
    let Ok(mut report) = updates.recv() else { return };
    let mut pause = HURRY;
    let mut was_answered = false;
    for beat in 1.. {
        let began = Instant::now();
        // A report can arrive although no reply does. The operator would then remove the standby that must take over,
        // and its order to disarm would never arrive.
        let standby_lost = report.standby_lost.filter(|_| was_answered);
        let result = send(&agent, control_folder, &Report { beat, standby_lost, ..report.clone() });
        was_answered = result.is_ok();
        let due = match result {
            Ok(reply) => {
                let acknowledges_verdict = matches!(report.activity, Activity::Ended(_));
                deliver_reply(ReceivedReply { reply, acknowledges_verdict });
                if standby_lost == report.standby_lost { began + pause } else { began }
            }
            Err(_) => began + pause.min(RETRY),
        };
        pause = pause.mul_f32(1.5).min(HEARTBEAT);
        loop {
            match updates.recv_timeout(due.saturating_duration_since(Instant::now())) {
                Ok(newer) if is_news(&report, &newer) => {
                    report = updates.try_iter().last().unwrap_or(newer);
                    pause = HURRY;
                    break;
                }
                Ok(newer) => report = newer,
                Err(RecvTimeoutError::Timeout) => break,
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }
}

/// Progress alone can wait for the next heartbeat.
fn is_news(old: &Report, new: &Report) -> bool {
    *old != Report { progress: old.progress, ..new.clone() }
}

fn agent() -> Agent {
    let config = Agent::config_builder()
        // The task's proxy settings are in our environment too, and are not meant for us.
        .proxy(None)
        .max_redirects(0)
        .input_buffer_size(8 * 1024)
        .output_buffer_size(8 * 1024)
        .timeout_connect(Some(CONNECT_TIMEOUT))
        .timeout_per_write(Some(REPLY_TIMEOUT))
        .timeout_per_read(Some(REPLY_TIMEOUT));
    config.build().into()
}

/// Both files can change under us: the kubelet rotates the token, and a reinstalled operator has a new address.
fn send(agent: &Agent, control_folder: &Path, report: &Report) -> Result<Reply> {
    let operator: SocketAddr = fs::read_to_string(control_folder.join(OPERATOR_FILE))?.parse()?;
    let token = fs::read_to_string(control_folder.join(TOKEN_FILE))?;
    let mut response = agent
        .post(format!("http://{operator}{REPORT_PATH}"))
        .header("authorization", format!("Bearer {token}"))
        .content_type("application/json")
        .send(serde_json::to_vec(report)?)?;
    Ok(serde_json::from_slice(&response.body_mut().read_to_vec()?)?)
}
