//! Good and bad paths between nodes, and which nodes they point to.

use std::collections::BTreeSet;

use crate::check::plan::Test;

/// Two nodes, in order of name. A test is a round trip, so its direction says little.
pub(super) type Pair<'a> = (&'a str, &'a str);

pub(super) fn pair(test: &Test) -> Option<Pair<'_>> {
    let (from, to) = (test.from.as_str(), test.to.as_deref()?);
    Some((from.min(to), from.max(to)))
}

pub(super) struct Paths<'a> {
    pub(super) good: BTreeSet<Pair<'a>>,
    pub(super) bad: BTreeSet<Pair<'a>>,
    /// The nodes with a good path to a gateway.
    pub(super) gateway: BTreeSet<&'a str>,
}

impl<'a> Paths<'a> {
    pub(super) fn has_good_path(&self, node: &str) -> bool {
        self.good.iter().any(|(one, other)| *one == node || *other == node)
    }

    /// The nodes whose every path is bad while some other path is good, and the bad paths that those do not explain.
    pub(super) fn blame(&self) -> (BTreeSet<&'a str>, Vec<Pair<'a>>) {
        let has_witness = !self.good.is_empty() || !self.gateway.is_empty();
        let suspects = self.bad.iter().flat_map(|(one, other)| [*one, *other]);
        let blamed: BTreeSet<_> =
            suspects.filter(|node| has_witness && !self.has_good_path(node) && !self.gateway.contains(node)).collect();
        let rest = self.bad.iter().filter(|(one, other)| !blamed.contains(one) && !blamed.contains(other));
        let rest = rest.copied().collect();
        (blamed, rest)
    }

    /// The sets of nodes that good paths join, for each that has one of `nodes`. A gateway joins none, since each switch
    /// may have its address.
    pub(super) fn groups(&self, nodes: &BTreeSet<&'a str>) -> Vec<BTreeSet<&'a str>> {
        let mut groups: Vec<BTreeSet<_>> = Vec::new();
        for &node in nodes {
            if groups.iter().any(|group| group.contains(node)) {
                continue;
            }
            let (mut group, mut unvisited) = (BTreeSet::from([node]), vec![node]);
            while let Some(next) = unvisited.pop() {
                let touching = self.good.iter().filter(|(one, other)| *one == next || *other == next);
                unvisited.extend(touching.flat_map(|(one, other)| [*one, *other]).filter(|end| group.insert(*end)));
            }
            groups.push(group);
        }
        groups
    }
}
