use cuda_test_utils::lint::check_source;
use rstest::rstest;

use crate::rules_in_function;

// The limits that docs/testing.md states.
const MAX_FILE_BYTES: usize = 4 << 20;
const MAX_BRACKET_DEPTH: usize = 128;
const MAX_CHAIN_TOKENS: usize = 4096;

fn refusal(source: &str) -> Option<String> {
    check_source("deep.rs", source).errors().first().map(|error| error.message.clone())
}

#[test]
fn a_file_past_the_size_limit_is_refused() {
    assert_eq!(refusal(&" ".repeat(MAX_FILE_BYTES + 1)).unwrap(), "larger than the limit of 4 MiB");
}

#[rstest]
fn brackets_nest_to_the_limit_and_no_further(
    #[values(("(", ")"), ("{", "}"), ("m![", "]"), ("m!{ @ ", "}"))] pair: (&str, &str),
) {
    let nested = |n| format!("{}b.uncapped(){}", pair.0.repeat(n), pair.1.repeat(n));
    assert_eq!(rules_in_function(&nested(MAX_BRACKET_DEPTH - 2)).len(), 1);
    for depth in [MAX_BRACKET_DEPTH, 20_000] {
        assert!(refusal(&nested(depth)).unwrap().contains("limit of 128"));
    }
}

/// Each shape is tried at the limit, where it must fit on the stack, and far past it.
#[rstest]
#[case::not("", "!", 1, "x", "")]
#[case::references("", "&", 1, "x", "")]
#[case::returns("", "return ", 1, "x", "")]
#[case::assignments("", "x = ", 2, "x", "")]
#[case::sums("", "1 + ", 2, "1", "")]
#[case::tries("x", "", 1, "", "?")]
#[case::methods("x", "", 3, "", ".f()")]
#[case::closures("", "|a, b| ", 5, "x", "")]
#[case::moved_closures("", "move |a, b| ", 6, "x", "")]
#[case::else_if("", "if a {} else ", 4, "{}", "")]
#[case::conditions("", "if ", 4, "x", " {} else {}")]
#[case::generics("let x: ", "A<fn() -> B, ", 9, "C", ">")]
#[case::reference_types("let x: ", "&", 1, "T", "")]
#[case::qualified_types("let x: ", "<", 5, "T", ">::A")]
#[case::patterns("let ", "&", 1, "x", "")]
#[case::imports("use ", "a::", 3, "b", "")]
fn nesting_without_brackets_never_overflows_the_stack(
    #[case] start: &str,
    #[case] before: &str,
    #[case] tokens: usize,
    #[case] core: &str,
    #[case] after: &str,
) {
    let source = |n| format!("fn f() {{ {start}{}{core}{}; }}", before.repeat(n), after.repeat(n));
    assert_eq!(refusal(&source((MAX_CHAIN_TOKENS - 16) / tokens)), None);
    assert!(refusal(&source(MAX_CHAIN_TOKENS + 1)).unwrap().contains("limit of 4096"));
}

#[test]
fn chains_add_up_through_brackets() {
    let chain = " + 1".repeat(500) + ")";
    let source = format!("const X: u8 = {}1{};", "(".repeat(10), chain.repeat(10));
    assert!(refusal(&source).unwrap().contains("limit of 4096"));
}

#[rstest]
#[case::items("", "#[test] fn f() {}\n", "")]
#[case::docs("", "//! text\n", "")]
#[case::table("const T: X = [", "A | B, 1 << 2, ", "];")]
#[case::fields("struct S {", "a: Map<K, V>, ", "}")]
#[case::arms("fn f() { match x {", "A | B if a < b => {} ", "} }")]
#[case::statements("fn f() {", "if a < b {} ", "}")]
fn long_flat_code_is_not_deep(#[case] start: &str, #[case] part: &str, #[case] end: &str) {
    assert_eq!(refusal(&format!("{start}{}{end}", part.repeat(MAX_CHAIN_TOKENS / 2))), None);
}

#[test]
fn constants_that_refer_to_constants_end() {
    let chain: String =
        (0..2000).map(|n| format!("const C{n}: u8 = C{0} + C{0};", n + 1)).collect();
    assert_eq!(rules_in_function(&format!("{chain} CUmemPoolProps {{ maxSize: C0 }}")), []);
}
