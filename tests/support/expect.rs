//! Assertions on messages and on JSON, and ways to read that JSON.

use serde_json::Value;

#[track_caller]
pub fn assert_says(text: &str, expected: &str) {
    assert!(text.contains(expected), "no {expected:?} in:\n{text}");
}

/// The object has each of these fields, with these values.
#[track_caller]
pub fn logged(line: &Value, fields: Value) {
    for (name, value) in fields.as_object().unwrap() {
        assert_eq!(line.get(name), Some(value), "{name} in {line}");
    }
}

/// The access log line has this outcome, and a reason with this text in it.
#[track_caller]
pub fn assert_reason(line: &Value, outcome: &str, part: &str) {
    let has_part = line["reason"].as_str().is_some_and(|reason| reason.contains(part));
    assert!(line["outcome"] == outcome && has_part, "no {outcome} with {part:?} in {line}");
}

#[track_caller]
pub fn items(list: &Value) -> std::slice::Iter<'_, Value> {
    list.as_array().unwrap().iter()
}

/// One field of each item in a list.
pub fn column(list: &Value, field: &str) -> Value {
    items(list).map(|item| item[field].clone()).collect()
}

/// The same, as text.
pub fn each(list: &Value, field: &str) -> Vec<String> {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    items(list).map(|item| text(&item[field])).collect()
}
