//! Recursive descent over the tokens, with bounded depth.

use super::{
    MAX_NESTING, MAX_QUERY_BYTES, Node, Query, QueryError, Span, Word,
    lexer::{Token, tokens},
};
use crate::{PartKind, text::did_you_mean, units::Quantity};

pub fn parse(text: &str) -> Result<Query, QueryError> {
    if text.len() > MAX_QUERY_BYTES {
        return Err(QueryError::new(
            format!("a query has at most {} KiB", MAX_QUERY_BYTES >> 10),
            &(0..0),
        ));
    }
    let mut parser = Parser { tokens: tokens(text)?, next: 0, end: text.trim_end().len() };
    let query = parser.or(0)?;
    match parser.peek() {
        None => Ok(query),
        Some(Token::Close) => Err(QueryError::new("this `)` closes nothing", &parser.here())),
        Some(_) => Err(parser.expected_join(&query)),
    }
}

struct Parser {
    tokens: Vec<(Token, Span)>,
    next: usize,
    end: usize,
}

fn is_keyword(word: &Word, keyword: &str) -> bool {
    !word.quoted && word.text.eq_ignore_ascii_case(keyword)
}

fn part_kind(text: &str, span: &Span) -> Result<PartKind, QueryError> {
    PartKind::ALL.into_iter().find(|kind| text.eq_ignore_ascii_case(kind.word())).ok_or_else(|| {
        QueryError::new(format!("`{text}` is not a part of a machine"), span).hint(
            did_you_mean(text, PartKind::ALL.map(PartKind::word))
                .unwrap_or("the parts are `cpu`, `gpu`, `network`, `data` and `scratch`".into()),
        )
    })
}

impl Parser {
    fn peek(&self) -> Option<&Token> {
        self.tokens.get(self.next).map(|(token, _)| token)
    }

    fn here(&self) -> Span {
        self.tokens.get(self.next).map_or(self.end..self.end, |(_, span)| span.clone())
    }

    fn since(&self, start: usize) -> Span {
        start..self.tokens[self.next - 1].1.end
    }

    fn take(&mut self, token: &Token) -> bool {
        let found = self.peek() == Some(token);
        self.next += usize::from(found);
        found
    }

    fn keyword(&mut self, keyword: &str) -> bool {
        let found = matches!(self.peek(), Some(Token::Word(word)) if is_keyword(word, keyword));
        self.next += usize::from(found);
        found
    }

    fn word(&mut self, expected: &str) -> Result<Word, QueryError> {
        match self.peek().cloned() {
            Some(Token::Word(word))
                if !["and", "or", "not"].iter().any(|k| is_keyword(&word, k)) =>
            {
                self.next += 1;
                Ok(word)
            }
            _ => Err(QueryError::new(format!("expected {expected}"), &self.here())),
        }
    }

    fn expected_join(&self, before: &Query) -> QueryError {
        let mut last = before;
        while let Node::And(items) | Node::Or(items) = &last.node {
            last = items.last().unwrap_or(last);
        }
        let next = match self.peek() {
            Some(Token::Word(word)) => word.text.as_str(),
            _ => "",
        };
        let hint = did_you_mean(next, ["and", "or", "is", "has"]).or(match &last.node {
            Node::Is { part, class, .. } if !next.is_empty() => Some(format!(
                "quote a name with spaces: {} is \"{} {next}\"",
                part.word(),
                class.text
            )),
            Node::Class(word) if !next.is_empty() => {
                Some(format!("write `{0} is {next}`, or compare with `{0} >= {next}`", word.text))
            }
            _ => None,
        });
        QueryError::new("expected `and`, `or` or the end", &self.here()).hint(hint)
    }

    fn list(
        &mut self,
        keyword: &str,
        join: fn(Vec<Query>) -> Node,
        item: impl Fn(&mut Self) -> Result<Query, QueryError>,
    ) -> Result<Query, QueryError> {
        let start = self.here().start;
        let mut items = vec![item(self)?];
        while self.keyword(keyword) {
            items.push(item(self)?);
        }
        Ok(if items.len() == 1 {
            items.remove(0)
        } else {
            Query { node: join(items), span: self.since(start) }
        })
    }

    fn or(&mut self, depth: usize) -> Result<Query, QueryError> {
        self.list("or", Node::Or, |this| this.list("and", Node::And, |this| this.unary(depth)))
    }

    fn unary(&mut self, depth: usize) -> Result<Query, QueryError> {
        let opening = self.here();
        if depth > MAX_NESTING {
            return Err(QueryError::new(format!("nested more than {MAX_NESTING} deep"), &opening));
        }
        let node = if self.keyword("not") {
            Node::Not(Box::new(self.unary(depth + 1)?))
        } else if self.take(&Token::Open) {
            let inner = self.or(depth + 1)?;
            match self.peek() {
                Some(Token::Close) => self.next += 1,
                Some(_) => return Err(self.expected_join(&inner)),
                None => return Err(QueryError::new("this `(` is never closed", &opening)),
            }
            inner.node
        } else {
            self.condition()?
        };
        Ok(Query { node, span: self.since(opening.start) })
    }

    fn condition(&mut self) -> Result<Node, QueryError> {
        let subject = self.word("a condition, such as `gpus >= 4`, `gpu is A100` or `Machine`")?;
        if self.keyword("is") {
            let part = part_kind(&subject.text, &subject.span)?;
            let class = self.word("a class").map_err(|error| {
                error.hint(format!("write `{0} is CLASS` or `not {0} is CLASS`", part.word()))
            })?;
            return Ok(Node::Is { part, class, successors: self.take(&Token::Plus) });
        }
        if self.keyword("has") {
            let part = part_kind(&subject.text, &subject.span)?;
            return Ok(Node::Has { part, feature: self.word("a feature, such as `avx512f`")? });
        }
        let Some(&Token::Op(op)) = self.peek() else { return Ok(Node::Class(subject)) };
        self.next += 1;
        let value = self.value()?;
        if is_keyword(&subject, PartKind::Data.word()) {
            let property = Word { text: "name".into(), ..subject };
            return Ok(Node::Compare { part: Some(PartKind::Data), property, op, value });
        }
        // A site's name may hold dots, so only a known part ends at the dot before a colon.
        let of_site = subject.text.contains(':');
        let Some((head, tail)) = subject.text.split_once('.') else {
            return Ok(Node::Compare { part: None, property: subject, op, value });
        };
        let dot = subject.span.start + head.len();
        match part_kind(head, &(subject.span.start..dot)) {
            Ok(part) => {
                let property =
                    Word { text: tail.into(), span: dot + 1..subject.span.end, quoted: false };
                Ok(Node::Compare { part: Some(part), property, op, value })
            }
            Err(_) if of_site => Ok(Node::Compare { part: None, property: subject, op, value }),
            Err(error) => Err(error),
        }
    }

    /// A value, with its unit if a space stands between the two.
    fn value(&mut self) -> Result<Word, QueryError> {
        let mut value = self.word("a value")?;
        if let Some(Token::Word(unit)) = self.peek()
            && value.text.parse::<f64>().is_ok()
            && Quantity::ALL.iter().any(|quantity| quantity.unit(&unit.text).is_some())
        {
            value.text.push_str(&unit.text);
            value.span.end = unit.span.end;
            self.next += 1;
        }
        Ok(value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn clauses(text: &str) -> Vec<&str> {
        parse(text).unwrap().clauses().iter().map(|clause| &text[clause.span.clone()]).collect()
    }

    #[test]
    fn and_binds_tighter_than_or_and_not_tighter_still() {
        assert_eq!(clauses("a or b and c"), ["a or b and c"]);
        assert_eq!(clauses("(a or b) AND NOT c and (d and e)"), ["(a or b)", "NOT c", "d", "e"]);
        assert_eq!(
            clauses("gpu is Ampere+ and memory>=4 GiB and name = n[1,3]"),
            ["gpu is Ampere+", "memory>=4 GiB", "name = n[1,3]"]
        );
    }

    #[test]
    fn a_mistake_is_marked_where_it_stands() {
        for (text, marked, said) in [
            ("cores >= 4 && gpus > 1", "&", "`and`"),
            ("(cores >= 4", "(", "never closed"),
            ("cores >= 4)", ")", "closes nothing"),
            ("gpuu is A100", "gpuu", "did you mean `gpu`"),
            ("gpus.memory > 4GB", "gpus", "did you mean `gpu`"),
            ("cores >= 4 adn gpus > 1", "adn", "did you mean `and`"),
            ("gpu is not T4", "not", "not gpu is"),
            ("gpu is RTX 4090", "4090", "\"RTX 4090\""),
            ("name = 'x", "'", "never closed"),
            ("cores >=", "", "expected a value"),
            ("", "", "expected a condition"),
        ] {
            let error = parse(text).unwrap_err();
            assert_eq!(&text[error.span.clone()], marked, "{text}");
            assert!(error.report(text).contains(said), "{}", error.report(text));
        }
    }

    #[test]
    fn deep_nesting_is_refused() {
        assert!(parse(&"(".repeat(20_000)).unwrap_err().message.contains("nested"));
        assert!(parse(&"not ".repeat(10_000)).unwrap_err().message.contains("nested"));
        assert!(parse(&"a".repeat(70_000)).unwrap_err().message.contains("64 KiB"));
    }
}
