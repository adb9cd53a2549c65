//! A label selector, in the syntax of `kubectl get -l`.

use braid_cni::quote;
use braid_netconf::whereabouts::names::is_object_name;
use kube::core::{Expression, Selector};

const MAX_LABEL_LENGTH: usize = 63;
/// An annotation has room for 80,000 terms, and each is tested against every pod of the namespace.
const MAX_LENGTH: usize = 2048;

/// The error names the part that is wrong. Empty text, which would select every pod, is wrong too.
pub(super) fn parse(text: &str) -> Result<Selector, String> {
    if text.len() > MAX_LENGTH {
        return Err(format!(
            "it is longer than {MAX_LENGTH} bytes; give the pods one label in common, and select that"
        ));
    }
    let mut in_parentheses = false;
    let terms = text.split(|c| {
        in_parentheses = (in_parentheses || c == '(') && c != ')';
        c == ',' && !in_parentheses
    });
    let refuse = |term: &str| {
        format!("{} is not KEY=VALUE, KEY!=VALUE, KEY, !KEY, KEY in (VALUES) or KEY notin (VALUES)", quote(term))
    };
    terms.map(str::trim).map(|term| expression(term).ok_or_else(|| refuse(term))).collect()
}

fn expression(term: &str) -> Option<Expression> {
    if let Some((head, list)) = term.strip_suffix(')').and_then(|term| term.split_once('(')) {
        let (name, operator) = head.trim_end().rsplit_once(char::is_whitespace)?;
        let values = list.split(',').map(value).collect::<Option<_>>()?;
        return match operator {
            "in" => Some(Expression::In(key(name)?, values)),
            "notin" => Some(Expression::NotIn(key(name)?, values)),
            _ => None,
        };
    }
    if let Some((name, text)) = term.split_once("!=") {
        return Some(Expression::NotEqual(key(name)?, value(text)?));
    }
    if let Some((name, text)) = term.split_once("==").or_else(|| term.split_once('=')) {
        return Some(Expression::Equal(key(name)?, value(text)?));
    }
    match term.strip_prefix('!') {
        Some(name) => key(name).map(Expression::DoesNotExist),
        None => key(term).map(Expression::Exists),
    }
}

fn key(text: &str) -> Option<String> {
    let text = text.trim();
    let is_valid = text.split_once('/').map_or(is_name(text), |(prefix, name)| is_object_name(prefix) && is_name(name));
    is_valid.then(|| text.to_owned())
}

fn value(text: &str) -> Option<String> {
    let text = text.trim();
    (text.is_empty() || is_name(text)).then(|| text.to_owned())
}

fn is_name(text: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric();
    text.len() <= MAX_LABEL_LENGTH
        && text.starts_with(is_plain)
        && text.ends_with(is_plain)
        && text.chars().all(|c| is_plain(c) || "-_.".contains(c))
}

#[cfg(test)]
mod tests {
    use kube::core::SelectorExt;

    use super::*;

    #[test]
    fn every_operator_selects_as_kubectl_does() {
        let labels = [("app", "db"), ("example.com/tier", "hot"), ("blank", "")];
        let labels = labels.map(|(key, value)| (key.to_owned(), value.to_owned())).into();
        for (text, expected) in [
            ("app=db", true),
            (" app == db , example.com/tier ", true),
            ("app=web", false),
            ("app!=web,other!=x,!other,blank=", true),
            ("!app", false),
            ("app in (web, db),example.com/tier notin(cold,warm)", true),
            ("app in (web,db),other", false),
            ("app notin (db)", false),
        ] {
            assert_eq!(parse(text).unwrap().matches(&labels), expected, "{text}");
        }
    }

    #[test]
    fn what_is_no_selector_is_refused() {
        for text in
            ["", " ", "app: db", "{\"app\":\"db\"}", "app=db,", "=db", "a=b=c", "a in b", "a in (b", "a/b/c", "a>1"]
        {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
