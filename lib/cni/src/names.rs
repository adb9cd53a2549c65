//! The names that the specification restricts. A name that passes is safe as part of a file name.

use crate::{Code, Error, Result, quote};

const IDENTIFIER_RULE: &str = "start with a letter or digit, and go on with those, \"_\", \".\" or \"-\"";

/// Checks a config's `name`.
pub fn check_network(name: &str) -> Result<()> {
    if name.is_empty() {
        return Err(Error::config("the network config has no \"name\""));
    }
    if !is_identifier(name) {
        return Err(Error::config(format!("network name {} is invalid: it must {IDENTIFIER_RULE}", quote(name))));
    }
    Ok(())
}

/// Checks a `CNI_CONTAINERID`.
pub fn check_container_id(id: &str) -> Result<()> {
    if is_identifier(id) {
        return Ok(());
    }
    let message = format!("CNI_CONTAINERID {} is invalid: it must {IDENTIFIER_RULE}", quote(id));
    Err(Error::new(Code::INVALID_ENVIRONMENT, message))
}

/// Checks an interface name by the kernel's rules.
pub fn check_interface(name: &str) -> Result<()> {
    let fault = if name.is_empty() || name.len() > 15 {
        "it must be 1 to 15 bytes long"
    } else if name == "." || name == ".." {
        "it may not be \".\" or \"..\""
    } else if name.chars().any(|c| matches!(c, '/' | ':' | '%') || c.is_whitespace() || c.is_control()) {
        // The kernel takes a name with "%" as a pattern, and would create a link that DEL cannot find.
        "it may not hold \"/\", \":\", \"%\", white space or control characters"
    } else {
        return Ok(());
    };
    Err(Error::new(Code::INVALID_ENVIRONMENT, format!("interface name {} is invalid: {fault}", quote(name))))
}

fn is_identifier(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '_' | '.' | '-'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_accepted_name_can_leave_a_directory() {
        for name in ["", ".", "..", "../a", "a/b", "a\0", "a b", "a\n"] {
            assert!(check_network(name).is_err() && check_container_id(name).is_err(), "{name:?}");
            assert!(check_interface(name).is_err(), "{name:?}");
        }
    }

    #[test]
    fn interface_names_follow_the_kernel() {
        for (name, valid) in [("net1", true), ("a23456789012345", true), ("a234567890123456", false), ("net%d", false)]
        {
            assert_eq!(check_interface(name).is_ok(), valid, "{name}");
        }
    }
}
