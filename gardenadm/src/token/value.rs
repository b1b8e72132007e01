//! The token itself, and the names that follow from it.

use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use ring::rand::{SecureRandom, SystemRandom};
use secrecy::{ExposeSecret, SecretString};

const ALPHABET: &[u8; 36] = b"abcdefghijklmnopqrstuvwxyz0123456789";
const ID_LENGTH: usize = 6;
const SECRET_LENGTH: usize = 16;
const SECRET_PREFIX: &str = "bootstrap-token-";

/// `<id>.<secret>`. The ID is public.
#[derive(Debug)]
pub struct Token {
    pub id: String,
    pub secret: SecretString,
}

impl Token {
    pub fn generate() -> Result<Self> {
        Ok(Self { id: random_text(ID_LENGTH)?, secret: random_text(SECRET_LENGTH)?.into() })
    }

    pub fn expose(&self) -> String {
        format!("{}.{}", self.id, self.secret.expose_secret())
    }
}

impl FromStr for Token {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (id, secret) = text.trim().split_once('.').unwrap_or_default();
        ensure!(
            is_part(id, ID_LENGTH) && is_part(secret, SECRET_LENGTH),
            "the token must have the form [a-z0-9]{{6}}.[a-z0-9]{{16}}: `gardenadm token generate` prints one"
        );
        Ok(Self { id: id.to_owned(), secret: secret.into() })
    }
}

/// The ID in an ID, a whole token or a Secret's name.
pub fn id_in(text: &str) -> Option<String> {
    let id = text.trim().strip_prefix(SECRET_PREFIX).unwrap_or(text.trim());
    if is_part(id, ID_LENGTH) { Some(id.to_owned()) } else { text.parse().ok().map(|token: Token| token.id) }
}

pub fn secret_name(id: &str) -> String {
    format!("{SECRET_PREFIX}{id}")
}

fn is_part(text: &str, length: usize) -> bool {
    text.len() == length && text.bytes().all(|byte| ALPHABET.contains(&byte))
}

fn random_text(length: usize) -> Result<String> {
    let mut text = String::new();
    while text.len() < length {
        let mut byte = [0];
        SystemRandom::new().fill(&mut byte).ok().context("the system gives no random numbers")?;
        // Draws past the alphabet's end are dropped; wrapping them round would favour its start.
        text.extend(ALPHABET.get(usize::from(byte[0] % 64)).copied().map(char::from));
    }
    Ok(text)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn generated_tokens_are_valid_distinct_and_use_the_whole_alphabet() {
        let tokens: BTreeSet<_> = (0..200).map(|_| Token::generate().unwrap().expose()).collect();
        assert_eq!(tokens.len(), 200);
        assert!(tokens.iter().all(|token| token.parse::<Token>().is_ok()));
        assert_eq!(tokens.iter().flat_map(|token| token.chars()).collect::<BTreeSet<_>>().len(), 37);
    }

    #[test]
    fn finds_the_id_in_each_spelling() {
        for text in ["abc123", " abc123.0123456789abcdef\n", "bootstrap-token-abc123"] {
            assert_eq!(id_in(text).as_deref(), Some("abc123"), "{text}");
        }
        for text in ["", "ABC123", "abc123-0123456789abcdef", "abc123.short", "bootstrap-token-../abc"] {
            assert_eq!(id_in(text), None, "{text}");
        }
    }
}
