//! Cuts a query into tokens.

use super::{QueryError, Span, Word};
use crate::Op;

#[derive(Clone, Debug, PartialEq)]
pub enum Token {
    Open,
    Close,
    Plus,
    Op(Op),
    Word(Word),
}

const SYMBOLS: [(&str, Token); 12] = [
    ("(", Token::Open),
    (")", Token::Close),
    ("+", Token::Plus),
    (">=", Token::Op(Op::Ge)),
    ("≥", Token::Op(Op::Ge)),
    ("<=", Token::Op(Op::Le)),
    ("≤", Token::Op(Op::Le)),
    ("!=", Token::Op(Op::Ne)),
    ("==", Token::Op(Op::Eq)),
    ("=", Token::Op(Op::Eq)),
    (">", Token::Op(Op::Gt)),
    ("<", Token::Op(Op::Lt)),
];

pub fn tokens(query: &str) -> Result<Vec<(Token, Span)>, QueryError> {
    let mut tokens = Vec::new();
    let mut rest = query.trim_start();
    while let Some(first) = rest.chars().next() {
        let start = query.len() - rest.len();
        let word = |text: &str, length: usize, quoted| {
            (Token::Word(Word { text: text.into(), span: start..start + length, quoted }), length)
        };
        let (token, length) =
            if let Some((symbol, token)) = SYMBOLS.iter().find(|(s, _)| rest.starts_with(s)) {
                (token.clone(), symbol.len())
            } else if first == '"' || first == '\'' {
                let (text, _) = rest[1..].split_once(first).ok_or_else(|| {
                    QueryError::new("this quote is never closed", &(start..start + 1))
                })?;
                word(text, text.len() + 2, true)
            } else {
                match word_length(rest) {
                    0 => return Err(stray(first, start)),
                    length => word(&rest[..length], length, false),
                }
            };
        tokens.push((token, start..start + length));
        rest = rest[length..].trim_start();
    }
    Ok(tokens)
}

fn word_length(text: &str) -> usize {
    let mut in_range = false;
    let end = text.find(|c: char| {
        in_range = (in_range || c == '[') && c != ']';
        !(c.is_alphanumeric() || "_-.:/[]@".contains(c) || (in_range && c == ','))
    });
    end.unwrap_or(text.len())
}

fn stray(character: char, at: usize) -> QueryError {
    let hint = match character {
        '&' | ',' | ';' => "join conditions with `and`",
        '|' => "join conditions with `or`",
        '!' => "negate a condition with `not`",
        _ => "put text with other characters in quotes",
    };
    QueryError::new(format!("unexpected {character:?}"), &(at..at + character.len_utf8()))
        .hint(hint.to_owned())
}
