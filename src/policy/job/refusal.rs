//! Why the API server did not create a pod, and whether waiting can help.

use crate::policy::quota::parse_quota_refusal;

/// What the API server's own decoding and validation put before the cause.
const VALIDATION_PREFIXES: [&str; 3] = ["cannot be handled as a Pod: ", "strict decoding error: ", "is invalid: "];
/// What an admission webhook's or policy's denial contains. Its status code is whatever its author chose.
const DENIAL_PHRASES: [&str; 2] = ["denied the request", "denied request"];
/// What the built-in admission plugins say about a pod that breaks a rule of its namespace.
const RULE_VIOLATION_PHRASES: [&str; 5] =
    ["must specify", " usage per ", "limit to request ratio", "violates PodSecurity", "insufficient quota to match"];

#[derive(Clone, Debug, PartialEq)]
pub struct Refusal {
    pub message: String,
    pub kind: RefusalKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RefusalKind {
    /// No cluster accepts the pod.
    Invalid,
    /// The namespace accepts the pod only if its quota, limit range or Pod Security level is changed.
    Unsatisfiable,
    /// The pod fits the quota once other pods end.
    QuotaFull,
    /// Such as a denial by a webhook or policy, which may be temporary.
    Other,
}

impl Refusal {
    /// `code` and `message` are those of the API server's response.
    pub fn classify(code: u16, message: String) -> Self {
        let contains_any = |phrases: &[&str]| phrases.iter().any(|phrase| message.contains(phrase));
        let kind = match parse_quota_refusal(&message) {
            _ if contains_any(&DENIAL_PHRASES) => RefusalKind::Other,
            Some(exceeded) if exceeded.iter().any(|resource| resource.exceeds_whole_quota()) => {
                RefusalKind::Unsatisfiable
            }
            Some(_) => RefusalKind::QuotaFull,
            None if [400, 422].contains(&code) && contains_any(&VALIDATION_PREFIXES) => RefusalKind::Invalid,
            None if code == 403 && contains_any(&RULE_VIOLATION_PHRASES) => RefusalKind::Unsatisfiable,
            None => RefusalKind::Other,
        };
        Self { message, kind }
    }

    /// Returns the message without the API server's preamble.
    pub fn get_validation_cause(&self) -> &str {
        VALIDATION_PREFIXES.iter().fold(&self.message, |text, prefix| text.split_once(prefix).map_or(text, |cut| cut.1))
    }
}

#[cfg(test)]
mod tests {
    use super::{RefusalKind::*, *};

    #[test]
    fn only_the_api_servers_own_validation_makes_a_pod_invalid() {
        let quota = |cpu: u32| format!("exceeded quota: q, requested: cpu={cpu}, used: cpu=3, limited: cpu=4");
        let cases = [
            (422, r#"Pod "p" is invalid: spec.containers[0].image: Required value"#, Invalid),
            (400, r#"admission webhook "w" denied the request: signature is invalid: timeout"#, Other),
            (422, "ValidatingAdmissionPolicy 'p' with binding 'b' denied request: freeze", Other),
            (400, r#"admission webhook "w" does not support dry run"#, Other),
            (403, r#"serviceaccount "missing" not found"#, Other),
            (403, r#"violates PodSecurity "restricted:latest": privileged"#, Unsatisfiable),
            (403, &quota(5), Unsatisfiable),
            (403, &quota(4), QuotaFull),
        ];
        for (code, message, expected) in cases {
            assert_eq!(Refusal::classify(code, message.into()).kind, expected, "{message}");
        }
    }
}
