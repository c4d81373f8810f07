//! Certificates as people make them with `openssl`.

use std::process::Command;

use oncewire_testkit::run;

use crate::support::*;

const P256: &str = "-newkey ec -pkeyopt ec_paramgen_curve:P-256";

fn openssl(site: &Site, args: &str) {
    run(Command::new("openssl").current_dir(site.path("")).args(args.split(' ')));
}

/// Makes `NAME.pem` and `NAME.key`, which sign themselves.
fn authority(site: &Site, name: &str, key: &str) {
    openssl(
        site,
        &format!("req -x509 {key} -nodes -subj /CN={name} -out {name}.pem -keyout {name}.key"),
    );
}

fn issue(site: &Site, name: &str, by: &str, names: &str) {
    let extensions = format!("-addext subjectAltName={names} -addext basicConstraints=CA:FALSE");
    let files = format!("-CA {by}.pem -CAkey {by}.key -out {name}.pem -keyout {name}.key");
    openssl(site, &format!("req -x509 {P256} -nodes -subj /CN={name} {extensions} {files}"));
}

/// A consumer that listens and a producer that dials, each with these flags.
fn pair(site: &Site, [hub, shop]: [&str; 2]) -> (Running, Running) {
    site.write("in", "tea\n");
    let send = format!("send --producer p --ring r --ring-size 1MiB --connect @ in {shop}");
    (site.start(&format!("recv --consumer c --listen @ {hub}")), site.start(&send))
}

#[test]
#[ignore = "needs openssl"]
fn a_default_self_signed_certificate_can_be_pinned_and_a_wildcard_may_come_first() {
    let site = Site::new();
    authority(&site, "ca", P256);
    authority(&site, "hub", "-newkey rsa:2048");
    issue(&site, "shop", "ca", "DNS:*.example.com,DNS:shop");
    let (_hub, mut shop) =
        pair(&site, ["--cert hub.pem --ca ca.pem", "--cert shop.pem --pin hub.pem"]);
    shop.ends(0, "");
}

#[test]
#[ignore = "needs openssl"]
fn an_algorithm_that_is_not_supported_is_named_as_that() {
    for key in [
        "-newkey ec -pkeyopt ec_paramgen_curve:P-521",
        "-newkey rsa-pss -pkeyopt rsa_keygen_bits:2048",
    ] {
        let site = Site::new();
        authority(&site, "ca", key);
        ["hub", "shop"].iter().for_each(|name| issue(&site, name, "ca", &format!("DNS:{name}")));
        let (mut hub, mut shop) = pair(&site, ["--cert hub.pem", "--cert shop.pem"]);
        shop.says("an algorithm that is not supported").says("not P-521 or RSA-PSS");
        hub.says("not P-521 or RSA-PSS");
        site.start("recv --consumer c --listen 127.0.0.1:0 --cert ca.pem")
            .ends(1, "its algorithm is not supported");
    }
}

#[test]
#[ignore = "needs openssl"]
fn an_authority_that_has_expired_is_trusted_no_longer() {
    let site = Site::new();
    authority(&site, "fresh", P256);
    ["hub", "shop"].iter().for_each(|name| issue(&site, name, "fresh", &format!("DNS:{name}")));
    openssl(&site, "x509 -in fresh.pem -signkey fresh.key -days -1 -out ca.pem");
    let (_hub, mut shop) = pair(&site, ["--cert hub.pem --ca fresh.pem", "--cert shop.pem"]);
    shop.says("the authority of the peer's certificate has expired");
}
