//! Says what was likely meant by a name that is valid, but is probably a slip of the hand.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::thread;
use std::time::{Duration, Instant};

use oncewire::Node;

use crate::admin::set_problem;
use crate::console::say;
use crate::signals;

/// A standby that has not come after so long is spoken of, whether or not its name looks wrong.
const STANDBY_DUE: Duration = Duration::from_secs(3);

/// The candidate that differs from `name` only by case or a few letters, unless one is that very name.
pub fn closest<'a>(name: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let lower = name.to_lowercase();
    let distance = |other: &str| strsim::damerau_levenshtein(&lower, &other.to_lowercase());
    let best = candidates.into_iter().min_by_key(|&other| (distance(other), other != name))?;
    (best != name && distance(best) <= name.chars().count().div_ceil(3)).then_some(best)
}

/// A sentence to add to a message, or nothing.
pub fn did_you_mean<'a>(name: &str, candidates: impl IntoIterator<Item = &'a str>) -> String {
    closest(name, candidates).map_or(String::new(), |meant| format!(". Did you mean {meant:?}?"))
}

/// Parses a flag that is repeated for several names. A name may hold a comma, so that only gets a warning.
pub fn one_name(
    flag: &'static str,
) -> impl Fn(&str) -> Result<String, Infallible> + Clone + Send + Sync {
    move |name| {
        if name.contains(',') {
            let each =
                name.split(',').map(|part| format!("--{flag} {}", part.trim().escape_debug()));
            let undo = match flag {
                "expect" | "standby" | "queue" => format!(", and --forget {name:?}"),
                "expect-group" => format!(", and --forget-group {name:?}"),
                _ => String::new(),
            };
            say(format_args!(
                "--{flag} {name:?} is one name, comma and all. If you meant several, write {}{undo}",
                Vec::from_iter(each).join(" ")
            ));
        }
        Ok(name.into())
    }
}

/// Until each of these consumers of `producer` has come, looks out for a stranger with nearly its name.
pub fn watch_arrivals(node: &Node, producer: &str, expected: &[String], standbys: &[String]) {
    let (node, producer, standbys) = (node.lend(), producer.to_owned(), standbys.to_vec());
    let named = BTreeSet::from_iter(expected.iter().chain(&standbys).cloned());
    let (mut absent, began) = (named.clone(), Instant::now());
    let watch = move || {
        while !absent.is_empty() && !signals::stops_within(Duration::from_millis(500)) {
            let status = node.status();
            let Some(held) = status.producers.iter().find(|held| held.name == producer) else {
                continue;
            };
            let strangers = held.consumers.iter().map(|one| &*one.consumer);
            let strangers = Vec::from_iter(strangers.filter(|&name| !named.contains(name)));
            absent.retain(|name| {
                let own = held.consumers.iter().find(|one| one.consumer == *name);
                let is_absent = own.is_some_and(|own| !own.is_linked);
                let (is_standby, hint) = (standbys.contains(name), did_you_mean(name, strangers.clone()));
                let is_suspect = !hint.is_empty() && own.is_some_and(|own| own.durable == 0);
                let problem = if is_absent && is_standby && (is_suspect || began.elapsed() > STANDBY_DUE) {
                    Some(format!("the standby {name:?} of {producer:?} has not come, and nothing is released without it{hint}"))
                } else {
                    (is_absent && is_suspect)
                        .then(|| format!("ops of {producer:?} are kept for {name:?}, which has never come{hint}"))
                };
                if set_problem(&format!("{producer:?} {name:?}"), problem.as_deref()) {
                    problem.iter().for_each(say);
                }
                is_absent
            });
        }
    };
    // It only gives advice, so a node that has no thread to spare does without.
    let _ = thread::Builder::new().name("oncewire-hints".into()).spawn(watch);
}

#[cfg(test)]
mod tests {
    use super::closest;

    #[test]
    fn only_a_name_that_is_nearly_the_same_is_suggested() {
        let known = ["orders", "invoices", "hub"];
        for (name, meant) in
            [("ordres", "orders"), ("ORDERS", "orders"), ("invoice", "invoices"), ("hbu", "hub")]
        {
            assert_eq!(closest(name, known), Some(meant));
        }
        for name in ["orders", "stock", ""] {
            assert_eq!(closest(name, known), None);
        }
    }
}
