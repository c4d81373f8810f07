//! Proves the layout that `docs/architecture.md` describes, from the syntax of the library's source.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use syn::visit::{self, Visit};
use syn::{ImplItem, Item, ReturnType, Type, UseTree};

/// Each may use only those before it.
const LAYERS: [&str; 18] = [
    "sys",
    "base",
    "wire",
    "log",
    "error",
    "event",
    "proto",
    "transport",
    "status",
    "context",
    "channel",
    "consume",
    "produce",
    "replica",
    "runtime",
    "node",
    "dispatch",
    "fuzz",
];

/// Names that would show a socket, a file, a thread, a lock or a clock.
const IMPURE_NAMES: [&str; 21] = [
    "mio",
    "net",
    "socket2",
    "rustls",
    "rustix",
    "TcpStream",
    "SocketAddr",
    "fs",
    "File",
    "PathBuf",
    "thread",
    "spawn",
    "parking_lot",
    "crossbeam_channel",
    "Mutex",
    "RwLock",
    "Condvar",
    "lock",
    "SystemTime",
    "elapsed",
    "coarse_wall_us",
];
const IMPURE_CALLS: [[&str; 2]; 2] = [["Instant", "now"], ["Now", "read"]];

/// A module's path within the crate. Each has one file.
type Module = Vec<String>;

/// What one file says, leaving aside its tests.
#[derive(Default)]
struct Facts {
    /// Every path that it imports or writes out.
    paths: Vec<Vec<String>>,
    /// The path that each imported name stands for.
    imports: BTreeMap<String, Vec<String>>,
    /// The names of the methods that it calls.
    method_calls: BTreeSet<String>,
    types: BTreeSet<String>,
    test_modules: Vec<String>,
    inline_modules: Vec<String>,
    /// The type of each inherent `impl`, with what it returns if it has just one method.
    impls: Vec<(String, Option<String>)>,
}

fn is_cfg_test(attribute: &syn::Attribute) -> bool {
    attribute.path().is_ident("cfg")
        && attribute.parse_args::<syn::Ident>().is_ok_and(|it| it == "test")
}

fn type_name(of: &Type) -> Option<String> {
    let Type::Path(of) = of else { return None };
    of.path.segments.last().map(|last| last.ident.to_string())
}

impl Facts {
    fn add_use(&mut self, mut path: Vec<String>, tree: &UseTree) {
        let (name, alias) = match tree {
            UseTree::Path(tree) => {
                path.push(tree.ident.to_string());
                return self.add_use(path, &tree.tree);
            }
            UseTree::Group(group) => {
                return group.items.iter().for_each(|tree| self.add_use(path.clone(), tree));
            }
            UseTree::Glob(_) => return self.paths.push(path),
            UseTree::Name(tree) => (&tree.ident, &tree.ident),
            UseTree::Rename(tree) => (&tree.ident, &tree.rename),
        };
        path.extend((name != "self").then(|| name.to_string()));
        self.imports.insert(alias.to_string(), path.clone());
        self.paths.push(path);
    }
}

impl Visit<'_> for Facts {
    fn visit_item(&mut self, item: &Item) {
        match item {
            Item::Mod(module) if module.attrs.iter().any(is_cfg_test) => {
                self.test_modules.push(module.ident.to_string());
                return;
            }
            Item::Mod(module) if module.content.is_some() => {
                self.inline_modules.push(module.ident.to_string())
            }
            Item::Use(import) => return self.add_use(Vec::new(), &import.tree),
            Item::Struct(defined) => _ = self.types.insert(defined.ident.to_string()),
            Item::Enum(defined) => _ = self.types.insert(defined.ident.to_string()),
            Item::Impl(block) if block.trait_.is_none() => {
                let returned = match &block.items[..] {
                    [ImplItem::Fn(only)] => match &only.sig.output {
                        ReturnType::Type(_, returned) => type_name(returned),
                        ReturnType::Default => None,
                    },
                    _ => None,
                };
                self.impls.extend(type_name(&block.self_ty).map(|name| (name, returned)));
            }
            _ => {}
        }
        visit::visit_item(self, item);
    }

    fn visit_visibility(&mut self, _: &syn::Visibility) {}

    fn visit_path(&mut self, path: &syn::Path) {
        self.paths.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        visit::visit_path(self, path);
    }

    fn visit_expr_method_call(&mut self, call: &syn::ExprMethodCall) {
        self.method_calls.insert(call.method.to_string());
        visit::visit_expr_method_call(self, call);
    }
}

struct Library(BTreeMap<Module, Facts>);

impl Library {
    /// Each source is given with its path below `src`.
    fn parse<S: AsRef<str>>(sources: impl IntoIterator<Item = (S, S)>) -> Self {
        let files = sources.into_iter().map(|(path, text)| {
            let parts = path.as_ref().trim_end_matches(".rs").split('/');
            let module = parts.filter(|&part| part != "mod" && part != "lib").map(String::from);
            let mut facts = Facts::default();
            facts.visit_file(&syn::parse_file(text.as_ref()).unwrap());
            (Module::from_iter(module), facts)
        });
        let mut files = BTreeMap::from_iter(files);
        let tests = files.iter().flat_map(|(parent, facts)| {
            facts
                .test_modules
                .iter()
                .map(|name| Module::from_iter(parent.iter().chain([name]).cloned()))
        });
        let tests = Vec::from_iter(tests);
        files.retain(|module, _| !tests.iter().any(|test| module.starts_with(test)));
        Self(files)
    }

    fn read() -> Self {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
        let (mut paths, mut sources) = (vec![root.clone()], Vec::new());
        while let Some(path) = paths.pop() {
            if path.is_dir() {
                paths.extend(fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()));
            } else {
                let inner = path.strip_prefix(&root).unwrap().display().to_string();
                sources.push((inner, fs::read_to_string(path).unwrap()));
            }
        }
        assert!(sources.len() > 100);
        Self::parse(sources)
    }

    /// The file that defines what `path` names when it is written in `from`, through any re-exports.
    fn resolve(&self, from: &Module, path: &[String]) -> Option<Module> {
        let mut at = from.clone();
        for (index, segment) in path.iter().enumerate() {
            let child = [&at[..], &path[index..=index]].concat();
            match segment.as_str() {
                "crate" => at.clear(),
                "super" => _ = at.pop(),
                "self" => {}
                _ if self.0.contains_key(&child) => at = child,
                _ if self.0[&at].inline_modules.contains(segment) => {}
                _ if index == 0 => return None,
                name => {
                    let import = self.0[&at].imports.get(name);
                    return import.and_then(|import| self.resolve(&at, import)).or(Some(at));
                }
            }
        }
        Some(at)
    }

    /// The other files that a file uses.
    fn uses(&self, module: &Module) -> BTreeSet<Module> {
        let used = self.0[module].paths.iter().filter_map(|path| self.resolve(module, path));
        used.filter(|other| other != module).collect()
    }

    fn upward_uses(&self) -> Vec<String> {
        let layer = |module: &Module| {
            let name = module.first()?;
            Some(LAYERS.iter().position(|layer| layer == name).expect("a module without a layer"))
        };
        let mut found = Vec::new();
        for module in self.0.keys().filter(|module| !module.is_empty()) {
            for used in self.uses(module).iter().filter(|used| layer(used) > layer(module)) {
                found.push(format!("{} uses {}", module.join("::"), used.join("::")));
            }
        }
        found
    }

    /// The files that use themselves by way of others.
    fn circles(&self) -> Vec<String> {
        let graph = BTreeMap::from_iter(self.0.keys().map(|module| (module, self.uses(module))));
        let is_on_circle = |start: &&Module| {
            let (mut reached, mut next) = (BTreeSet::new(), vec![*start]);
            while let Some(module) = next.pop() {
                next.extend(graph[module].iter().filter(|&used| reached.insert(used)));
            }
            reached.contains(*start)
        };
        self.0.keys().filter(is_on_circle).map(|module| module.join("::")).collect()
    }

    /// Methods that lie outside the file of their type. One that only begins a type of its own file
    /// may, as `Node::builder` does, or the two files would use each other.
    fn scattered_methods(&self) -> Vec<String> {
        let mut found = Vec::new();
        for (module, facts) in &self.0 {
            for (name, returned) in
                facts.impls.iter().filter(|(name, _)| facts.imports.contains_key(name))
            {
                if !returned.as_ref().is_some_and(|returned| facts.types.contains(returned)) {
                    found.push(format!("{} has methods of {name}", module.join("::")));
                }
            }
        }
        found
    }

    fn impurities(&self) -> Vec<String> {
        let mut found = Vec::new();
        for (module, facts) in
            self.0.iter().filter(|(module, _)| module.starts_with(&["proto".into()]))
        {
            let names = facts.paths.iter().flatten().chain(&facts.method_calls);
            let names = names.filter(|name| IMPURE_NAMES.contains(&name.as_str())).cloned();
            let calls = facts.paths.iter().flat_map(|path| path.windows(2));
            let calls = calls.filter(|&pair| IMPURE_CALLS.iter().any(|call| pair == call));
            for name in names.chain(calls.map(|pair| pair.join("::"))) {
                found.push(format!("{} names {name}", module.join("::")));
            }
        }
        found
    }
}

const NONE: [&str; 0] = [];

#[test]
fn no_module_uses_one_that_is_built_on_it() {
    assert_eq!(Library::read().upward_uses(), NONE);
}

#[test]
fn no_files_use_each_other_in_a_circle() {
    assert_eq!(Library::read().circles(), NONE);
}

#[test]
fn the_methods_of_a_type_are_in_its_own_file() {
    assert_eq!(Library::read().scattered_methods(), NONE);
}

#[test]
fn the_protocol_names_no_socket_file_thread_lock_or_clock() {
    assert_eq!(Library::read().impurities(), NONE);
}

#[test]
fn each_check_finds_its_fault_even_behind_a_re_export() {
    let library = Library::parse([
        ("lib.rs", "mod node; mod proto; pub use node::Node;"),
        ("node.rs", "pub struct Node;"),
        ("proto/mod.rs", "mod a; mod b; pub use a::A; pub use b::B;"),
        (
            "proto/a.rs",
            "use super::B; pub struct A(crate::Node); impl B { fn f(&self) { self.lock(); } }",
        ),
        ("proto/b.rs", "pub struct B; fn g(_: crate::proto::A) { std::time::Instant::now(); }"),
    ]);
    assert_eq!(library.upward_uses(), ["proto::a uses node"]);
    assert_eq!(library.circles(), ["proto::a", "proto::b"]);
    assert_eq!(library.scattered_methods(), ["proto::a has methods of B"]);
    assert_eq!(library.impurities(), ["proto::a names lock", "proto::b names Instant::now"]);
}
