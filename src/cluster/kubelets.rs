//! Tells a kubelet that is dead from kubelets that are merely behind.

use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};

use crate::model::Name;

/// A kubelet that is alive says something about its new pods sooner than this.
const PATIENCE: Duration = Duration::from_secs(2);
/// When more nodes than this are quiet at once, the likelier cause is an API server that cannot keep up. Replacing
/// their pods would only add to its load.
const BELIEVABLE_NODES: usize = 2;

#[derive(Debug, Default)]
pub struct Kubelets {
    /// For nodes with a new pod that their kubelet has yet to answer.
    quiet_since: HashMap<Name, Instant>,
    mute: HashSet<Name>,
}

impl Kubelets {
    pub fn is_mute(&self, node: &str) -> bool {
        self.mute.contains(node)
    }

    pub fn hear(&mut self, node: &str) {
        self.quiet_since.remove(node);
        self.mute.remove(node);
    }

    /// `unanswered` are the nodes with such a pod. Returns those that have just been found mute.
    pub fn review(&mut self, unanswered: HashSet<Name>, now: Instant) -> Vec<Name> {
        let since = |node: Name| (node.clone(), self.quiet_since.get(&node).copied().unwrap_or(now));
        self.quiet_since = unanswered.into_iter().map(since).collect();
        let quiet = self.quiet_since.iter().filter(|(_, since)| now >= **since + PATIENCE);
        let quiet: HashSet<_> = quiet.map(|(node, _)| node.clone()).collect();
        let mute = if quiet.len() > BELIEVABLE_NODES { HashSet::default() } else { quiet };
        let before = std::mem::replace(&mut self.mute, mute);
        self.mute.difference(&before).cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found_mute(nodes: &[&str], heard: &str) -> Vec<Name> {
        let (mut kubelets, now) = (Kubelets::default(), Instant::now());
        let unanswered = || nodes.iter().map(|&node| node.into()).collect();
        assert!(kubelets.review(unanswered(), now).is_empty());
        kubelets.hear(heard);
        kubelets.review(unanswered(), now + PATIENCE)
    }

    #[test]
    fn a_kubelet_is_mute_only_if_it_answers_nothing_while_most_others_do() {
        assert_eq!(found_mute(&["dead", "busy"], "busy"), ["dead".into()]);
        assert_eq!(found_mute(&["a", "b", "c"], ""), []);
    }
}
