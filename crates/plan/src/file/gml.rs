//! GML, read into the shape of node-link JSON.

use serde_json::{Map, Value, json};

const MAX_DEPTH: usize = 32;

struct GmlParser<'a> {
    text: &'a str,
    rest: &'a str,
}

/// An error has its line.
pub(super) fn parse(text: &str) -> Result<Value, (usize, &'static str)> {
    let mut reader = GmlParser { text, rest: text };
    let mut file = reader.list(0).map_err(|problem| (reader.line(), problem))?;
    file.remove("graph").ok_or((1, "no `graph [ … ]`; give GML or node-link JSON"))
}

impl<'a> GmlParser<'a> {
    fn list(&mut self, depth: usize) -> Result<Map<String, Value>, &'static str> {
        let mut entries = Map::new();
        loop {
            let key = match (self.token()?, depth) {
                (None, 0) | (Some("]"), 1..) => return Ok(entries),
                (None, _) => return Err("the file ends inside a list, so it may be cut off"),
                (Some(key), _)
                    if key.starts_with(|letter: char| letter.is_alphabetic() || letter == '_') =>
                {
                    key.to_lowercase()
                }
                _ => return Err("expected a key; give GML or node-link JSON"),
            };
            let value = match self.token()? {
                None | Some("]") => return Err("a key has no value"),
                Some("[") if depth >= MAX_DEPTH => return Err("lists are more than 32 deep"),
                Some("[") => self.list(depth + 1)?.into(),
                Some(word) => match word.strip_prefix('"') {
                    Some(quoted) => {
                        html_escape::decode_html_entities(quoted.trim_end_matches('"')).into()
                    }
                    None => word.parse::<f64>().map_or_else(|_| word.into(), Value::from),
                },
            };
            if depth == 1 && ["node", "edge"].contains(&&*key) {
                entries
                    .entry(key + "s")
                    .or_insert(json!([]))
                    .as_array_mut()
                    .ok_or("expected a list")?
                    .push(value);
            } else {
                entries.insert(key, value);
            }
        }
    }

    fn token(&mut self) -> Result<Option<&'a str>, &'static str> {
        self.rest = self.rest.trim_start();
        while self.rest.starts_with('#') {
            self.rest = self.rest.split_once('\n').map_or("", |(_, rest)| rest.trim_start());
        }
        let length = match self.rest.chars().next() {
            None => return Ok(None),
            Some('[' | ']') => 1,
            Some('"') => 2 + self.rest[1..].find('"').ok_or("a quote isn't closed")?,
            Some(_) => self
                .rest
                .find(|letter: char| letter.is_whitespace() || "[]\"".contains(letter))
                .unwrap_or(self.rest.len()),
        };
        let (token, rest) = self.rest.split_at(length);
        self.rest = rest;
        Ok(Some(token))
    }

    fn line(&self) -> usize {
        1 + self.text[..self.text.len() - self.rest.len()].matches('\n').count()
    }
}
