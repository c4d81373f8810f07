//! The two forms of a connection string, and the service file. No error quotes its input, which
//! may hold a password.

use percent_encoding::percent_decode_str;

type Pairs = Vec<(String, String)>;

pub fn parse(text: &str) -> Result<Pairs, &'static str> {
    match text.strip_prefix("postgres://").or_else(|| text.strip_prefix("postgresql://")) {
        Some(rest) => parse_url(rest),
        None => parse_keywords(text),
    }
}

/// `user:password@host:port,host:port/dbname?keyword=value&…`, where every part may be left out.
fn parse_url(url: &str) -> Result<Pairs, &'static str> {
    // A password may hold a bare `/` or `?`, and a parameter's value an `@`.
    let is_login = |login: &str| !login.split_once('?').is_some_and(|(_, rest)| rest.contains('='));
    let (login, rest) =
        url.split_once('@').filter(|(login, _)| is_login(login)).unwrap_or(("", url));
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (servers, dbname) = rest.split_once('/').unwrap_or((rest, ""));
    if servers.contains('@') {
        return Err("an `@` in a user's name or a password must be written `%40`");
    }

    let (mut hosts, mut ports) = (Vec::new(), Vec::new());
    for server in servers.split(',') {
        let (host, port) = match server.strip_prefix('[') {
            Some(rest) => rest.split_once(']').ok_or("an IPv6 address lacks its `]`")?,
            None => server.split_at(server.find(':').unwrap_or(server.len())),
        };
        hosts.push(host);
        ports.push(port.trim_start_matches(':'));
    }
    let (hosts, ports) = (hosts.join(","), ports.join(","));
    let parts = [
        ("user", user),
        ("password", password),
        ("host", &hosts),
        ("port", &ports),
        ("dbname", dbname),
    ];
    let mut pairs =
        Vec::from_iter(parts.into_iter().filter(|(_, value)| !value.trim_matches(',').is_empty()));
    for parameter in query.split('&').filter(|parameter| !parameter.is_empty()) {
        pairs.push(match parameter.split_once('=').ok_or("a parameter lacks its `=`")? {
            ("ssl", "true") => ("sslmode", "require"),
            pair => pair,
        });
    }
    let decode = |text| {
        let decoded = percent_decode_str(text).decode_utf8();
        decoded.map(String::from).map_err(|_| "what is percent-encoded is not UTF-8")
    };
    pairs.into_iter().map(|(keyword, value)| Ok((decode(keyword)?, decode(value)?))).collect()
}

/// `keyword=value keyword = 'a value'`, where a backslash escapes any character.
fn parse_keywords(mut text: &str) -> Result<Pairs, &'static str> {
    let mut pairs = Vec::new();
    while !text.trim_start().is_empty() {
        let (keyword, rest) =
            text.split_once('=').ok_or("it is neither a URL nor keyword=value")?;
        let is_quoted = rest.trim_start().starts_with('\'');
        let mut chars = rest.trim_start()[usize::from(is_quoted)..].chars();
        let mut value = String::new();
        loop {
            match chars.next() {
                Some('\\') => value.extend(chars.next()),
                Some('\'') if is_quoted => break,
                None if is_quoted => return Err("a quote is not closed"),
                Some(c) if is_quoted || !c.is_whitespace() => value.push(c),
                _ => break,
            }
        }
        pairs.push((keyword.trim().into(), value));
        text = chars.as_str();
    }
    Ok(pairs)
}

/// The lines under `[name]` in a service file, if it has that section.
pub fn section(file: &str, name: &str) -> Result<Option<Pairs>, String> {
    let mut lines = (1..).zip(file.lines().map(str::trim));
    if !lines.any(|(_, line)| {
        line.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) == Some(name)
    }) {
        return Ok(None);
    }
    let pair = |(number, line): (u32, &str)| match line.split_once('=') {
        Some((keyword, value)) => Ok((keyword.trim_end().into(), value.trim_start().into())),
        None => Err(format!("line {number} is not keyword=value")),
    };
    lines
        .take_while(|(_, line)| !line.starts_with('['))
        .filter(|(_, line)| !line.is_empty() && !line.starts_with('#'))
        .map(pair)
        .collect::<Result<_, _>>()
        .map(Some)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn joined(pairs: Pairs) -> String {
        Vec::from_iter(pairs.iter().map(|(keyword, value)| format!("{keyword}={value}"))).join("|")
    }

    #[test]
    fn either_form_of_string_is_read_as_libpq_reads_it() {
        for (text, expected) in [
            ("", ""),
            ("postgres://", ""),
            ("postgresql://u:p%40ss@h:1/d", "user=u|password=p@ss|host=h|port=1|dbname=d"),
            ("postgres://u:a/b?c@h", "user=u|password=a/b?c|host=h"),
            ("postgres://a,[::1]:2/d?user=x@y", "host=a,::1|port=,2|dbname=d|user=x@y"),
            (
                "postgres://%2Frun/d?options=-c%20a%3Db&ssl=true",
                "host=/run|dbname=d|options=-c a=b|sslmode=require",
            ),
            (r" host = h password='it\'s a \\' user=a\ b", r"host=h|password=it's a \|user=a b"),
            (
                "password='sslmode=disable' sslmode=require",
                "password=sslmode=disable|sslmode=require",
            ),
        ] {
            assert_eq!(joined(parse(text).unwrap()), expected, "{text}");
        }
        for text in ["shop", "host='h", "postgres://[::1", "postgres://h?a", "postgres://u:a@b@h"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_service_has_only_the_lines_of_its_own_section() {
        let file = "[a]\r\nhost=x\r\n\r\n[b]\r\n# ours\r\nhost = y\r\nport=1\r\n[c]\r\nnonsense";
        assert_eq!(joined(section(file, "b").unwrap().unwrap()), "host=y|port=1");
        assert_eq!(section(file, "d"), Ok(None));
        assert_eq!(section(file, "c"), Err("line 9 is not keyword=value".into()));
    }
}
