//! A chat at three sites, in which an answer never shows before its question.
//!
//! Oslo asks, Lima answers, and Pune reads both. Pune hears from Lima first, and still shows the
//! question first. Run it with `cargo run --example chat`.

use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use oncewire::{Event, Fault, MIB, MemorySink, Node, Producer, Ring};

const PATIENCE: Duration = Duration::from_secs(60);

struct Site {
    node: Node,
    says: Producer,
    screen: Receiver<String>,
}

impl Site {
    fn open(name: &str) -> Result<Self, Fault> {
        let (node, (show, screen)) =
            (Node::builder(name).listen("127.0.0.1:0").spawn()?, mpsc::channel());
        let sink = MemorySink::new(move |op| {
            Ok(show.send(format!("{}: {}", op.producer(), str::from_utf8(op.payload())?))?)
        });
        node.consumer(&format!("screen.{name}")).from("chat.*").run(sink)?;
        // What is said here depends on all that the screen has shown. That takes no code.
        let says = node.producer(&format!("chat.{name}"), Ring::memory(MIB)?)?;
        Ok(Self { node, says, screen })
    }

    fn link(&self, other: &Self) -> Result<(), Fault> {
        Ok(self.node.connect(other.node.local_addrs()[0])?)
    }
}

fn main() -> Result<(), Fault> {
    let [mut oslo, mut lima, pune] =
        [Site::open("oslo")?, Site::open("lima")?, Site::open("pune")?];
    lima.link(&oslo)?;
    pune.link(&lima)?;

    oslo.says.append("Is the release out?")?;
    lima.screen.recv_timeout(PATIENCE)?;
    lima.says.append("Since noon.")?;

    // Pune has the answer, but no path to Oslo yet.
    let mut events = std::iter::from_fn(|| pune.node.next_event(PATIENCE));
    println!(
        "({})",
        events.find(|event| matches!(event, Event::Waiting { .. })).ok_or("nothing waited")?
    );
    pune.link(&oslo)?;

    let shown = [pune.screen.recv_timeout(PATIENCE)?, pune.screen.recv_timeout(PATIENCE)?];
    assert_eq!(shown, ["chat.oslo: Is the release out?", "chat.lima: Since noon."]);
    println!("{}", shown.join("\n"));
    Ok(())
}

#[test]
fn the_answer_shows_after_its_question() {
    main().unwrap();
}
