//! JSON that is well formed, and wrong somewhere.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use serde_json::{Value, json};

#[derive(Clone, Debug)]
enum Change {
    Replace(Value),
    /// By another part of the same document.
    Graft(Index),
    Edit(u8, Index, char),
    Remove(Index),
    /// An item twice, or a key again in capitals.
    Repeat(Index),
}

/// One of the samples, with up to three of its parts changed.
pub fn json(samples: Vec<Value>) -> impl Strategy<Value = Value> {
    let change = prop_oneof![
        3 => select(awkward()).prop_map(Change::Replace),
        2 => any::<Index>().prop_map(Change::Graft),
        3 => (any::<(u8, Index)>(), crate::character()).prop_map(|((kind, at), new)| Change::Edit(kind, at, new)),
        1 => any::<Index>().prop_map(Change::Remove),
        1 => any::<Index>().prop_map(Change::Repeat),
    ];
    (select(samples), prop::collection::vec((any::<Index>(), change), 1..4)).prop_map(|(mut document, changes)| {
        changes.into_iter().for_each(|(place, change)| apply(&mut document, place, change));
        document
    })
}

/// As a file or a socket gives it: mostly [`json()`], and sometimes with the text itself damaged.
pub fn json_bytes(samples: Vec<Value>) -> impl Strategy<Value = Vec<u8>> {
    let encode = |value: &Value| value.to_string().into_bytes();
    let torn = crate::bytes(samples.iter().map(encode).collect());
    prop_oneof![4 => json(samples).prop_map(move |value| encode(&value)), 1 => torn]
}

/// Values at the edge of some type.
fn awkward() -> Vec<Value> {
    let others = json!([null, true, [], [null], [[]], {}, {"": {}}, 0, 1, -1, 1.5, 1e300, "é".repeat(400)]);
    let numbers = [32, 255, 256, 4095, 65536, u32::MAX.into(), 1 << 32, 1 << 63, u64::MAX].map(Value::from);
    let words = "|..|../../x|/|a;B=c|a\nb|\0|%d|0.0.0.0|255.255.255.255|::|::ffff:10.0.0.1|0.0.0.0/0|10.0.0.0/31|\
                 255.255.255.255/32|255.255.255.252/30|::/0|::/127|::ffff:0:0/96|::ffff:10.0.0.0/120|/0|/128|\
                 ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff/128|ffff:ffff:ffff:ffff:ffff:ffff:ffff:fffc/126|0.1.0|1.1.0";
    others.as_array().into_iter().flatten().cloned().chain(numbers).chain(words.split('|').map(Value::from)).collect()
}

fn apply(document: &mut Value, place: Index, change: Change) {
    let mut places = Vec::new();
    list_places(document, String::new(), &mut places);
    let change = match change {
        Change::Graft(from) => Change::Replace(document.pointer(&places[from.index(places.len())]).cloned().into()),
        other => other,
    };
    let part = document.pointer_mut(&places[place.index(places.len())]).expect("a listed place");
    match (change, part) {
        (Change::Replace(new), part) => *part = new,
        (Change::Edit(kind, at, new), Value::String(text)) => {
            let mut characters = text.chars().collect();
            crate::damage(&mut characters, kind, at, new);
            *text = String::from_iter(characters);
        }
        (Change::Remove(at), Value::Array(items)) if !items.is_empty() => drop(items.remove(at.index(items.len()))),
        (Change::Repeat(at), Value::Array(items)) if !items.is_empty() => items.push(at.get(items).clone()),
        (Change::Remove(at), Value::Object(members)) if !members.is_empty() => {
            let key = members.keys().nth(at.index(members.len())).cloned();
            members.retain(|each, _| Some(each) != key.as_ref());
        }
        (Change::Repeat(at), Value::Object(members)) if !members.is_empty() => {
            let again = members.iter().nth(at.index(members.len())).map(|(key, is)| (key.to_uppercase(), is.clone()));
            members.extend(again);
        }
        _ => {}
    }
}

fn list_places(value: &Value, pointer: String, places: &mut Vec<String>) {
    for (index, item) in value.as_array().into_iter().flatten().enumerate() {
        list_places(item, format!("{pointer}/{index}"), places);
    }
    for (key, member) in value.as_object().into_iter().flatten() {
        list_places(member, format!("{pointer}/{}", key.replace('~', "~0").replace('/', "~1")), places);
    }
    places.push(pointer);
}
