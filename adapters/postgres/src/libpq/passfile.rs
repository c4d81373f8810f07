//! The password file: lines of `host:port:database:user:password`, where `*` matches anything.

use std::os::unix::fs::MetadataExt;

use super::{Settings, read_text};

#[derive(Default)]
pub struct Passfile {
    text: String,
    /// Why the file is not used. That matters only if a password turns out to be needed.
    pub problem: Option<String>,
}

impl Passfile {
    pub fn read(settings: &Settings) -> Self {
        let Some(path) = settings.file("passfile", ".pgpass") else { return Self::default() };
        let text = match path.metadata() {
            Ok(about) if about.mode() & 0o077 != 0 => {
                Err("others may read it: chmod 600 it".into())
            }
            _ => read_text(&path).map_err(|error| error.to_string()),
        };
        match text {
            Ok(text) => Self { text, problem: None },
            Err(reason) => {
                let problem = Some(format!("the passfile {path:?} is not used: {reason}"));
                Self { text: String::new(), problem }
            }
        }
    }

    /// The password on the first line that matches a host, a port, a database and a user.
    pub fn find(&self, wanted: [&str; 4]) -> Option<String> {
        self.text.lines().filter(|line| !line.starts_with('#')).map(fields).find_map(|fields| {
            let is_match =
                fields.iter().zip(wanted).all(|(field, wanted)| field == "*" || field == wanted);
            fields.into_iter().nth(4).filter(|_| is_match)
        })
    }
}

/// A backslash escapes a colon, or itself.
fn fields(line: &str) -> Vec<String> {
    let (mut fields, mut field, mut chars) = (Vec::new(), String::new(), line.chars());
    while let Some(c) = chars.next() {
        match c {
            '\\' => field.push(chars.next().unwrap_or('\\')),
            ':' => fields.push(std::mem::take(&mut field)),
            _ => field.push(c),
        }
    }
    fields.push(field);
    fields
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_line_that_matches_gives_the_password() {
        let text = "#*:*:*:*:no\r\nh:1\r\n\\:\\:1:*:d:u:a\\:b\\\\\r\n*:*:*:u:any\r\n".into();
        let file = Passfile { text, problem: None };
        assert_eq!(file.find(["::1", "5432", "d", "u"]).unwrap(), "a:b\\");
        assert_eq!(file.find(["h", "1", "d", "u"]).unwrap(), "any");
        assert_eq!(file.find(["h", "1", "d", "other"]), None);
    }
}
