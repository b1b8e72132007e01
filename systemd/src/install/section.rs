//! The `[Install]` section of a unit file and its drop-ins.

use anyhow::{Result, bail};

use crate::UnitName;

#[derive(Debug, Default, PartialEq)]
pub struct Section {
    pub wanted_by: Vec<String>,
    pub required_by: Vec<String>,
    pub upheld_by: Vec<String>,
    pub aliases: Vec<String>,
    pub also: Vec<String>,
    pub default_instance: Vec<String>,
}

impl Section {
    /// Adds the settings of the next file. An empty value clears what came before.
    pub fn read(&mut self, text: &str) {
        let mut inside = false;
        let mut pending = String::new();
        let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
        for line in lines.filter(|line| !line.starts_with(['#', ';'])).chain([""]) {
            if let Some(continued) = line.strip_suffix('\\') {
                pending.extend([continued, " "]);
                continue;
            }
            let line = std::mem::take(&mut pending) + line;
            if line.starts_with('[') {
                inside = line == "[Install]";
            } else if inside && let Some((key, value)) = line.split_once('=') {
                self.set(key.trim(), value.trim());
            }
        }
    }

    fn set(&mut self, key: &str, value: &str) {
        let list = match key {
            "WantedBy" => &mut self.wanted_by,
            "RequiredBy" => &mut self.required_by,
            "UpheldBy" => &mut self.upheld_by,
            "Alias" => &mut self.aliases,
            "Also" => &mut self.also,
            "DefaultInstance" => &mut self.default_instance,
            _ => return,
        };
        if value.is_empty() {
            list.clear();
        }
        list.extend(value.split_whitespace().map(|word| word.trim_matches(['"', '\'']).to_owned()));
    }
}

/// The unit that `word` names in the section of `unit`.
pub fn expand(word: &str, unit: &UnitName) -> Result<UnitName> {
    let (prefix, instance, kind) = unit.parts();
    let mut name = String::new();
    let mut chars = word.chars();
    while let Some(c) = chars.next() {
        if c != '%' {
            name.push(c);
            continue;
        }
        name.push_str(match chars.next() {
            Some('n') => unit.as_str(),
            Some('N') => &unit.as_str()[..unit.as_str().len() - kind.len() - 1],
            Some('p') => prefix,
            Some('j') => prefix.rsplit('-').next().unwrap_or(prefix),
            Some('i') => instance.unwrap_or_default(),
            _ => bail!("[Install] names {word:?}: without a running systemd, use only %n, %N, %p, %j and %i"),
        });
    }
    Ok(name.try_into()?)
}
