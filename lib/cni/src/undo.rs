//! Taking back the steps of an ADD that fails.

use crate::{Error, Failures, Result};

/// The steps that would undo the work so far.
pub struct Undo<'a>(Vec<Box<dyn FnOnce() -> Result<()> + 'a>>);

impl<'a> Undo<'a> {
    /// Runs `work`. If it fails, the steps that it pushed run in reverse, and their failures follow its own.
    pub fn on_failure<T>(work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let mut undo = Self(Vec::new());
        work(&mut undo).map_err(|mut cause| {
            let mut failures = Failures::default();
            for step in undo.0.into_iter().rev() {
                failures.note(step());
            }
            if let Err(left) = failures.finish() {
                cause.msg = format!("{}; undoing it failed too: {left}", cause.msg);
            }
            cause
        })
    }

    /// Adds a step.
    pub fn push<E: Into<Error>>(&mut self, step: impl FnOnce() -> Result<(), E> + 'a) {
        self.0.push(Box::new(|| step().map_err(Into::into)));
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    #[test]
    fn steps_run_in_reverse_only_on_failure_and_the_cause_stays_first() {
        let undone = RefCell::new(Vec::new());
        let attempt = |outcome: Result<()>| {
            Undo::on_failure(|undo| {
                for step in [1, 2] {
                    let undone = &undone;
                    undo.push(move || {
                        undone.borrow_mut().push(step);
                        if step == 2 { Err(Error::other("stuck")) } else { Ok(()) }
                    });
                }
                outcome
            })
        };
        assert_eq!(attempt(Ok(())), Ok(()));
        assert_eq!(attempt(Err(Error::config("bad"))), Err(Error::config("bad; undoing it failed too: stuck")));
        assert_eq!(*undone.borrow(), [2, 1]);
    }
}
