package repotest_test

import (
	"flag"
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/quorate-go/quorate/internal/testing/testutil"
)

var update = flag.Bool("update", false, "rewrite docs/reasons.md")

const reasonsHeader = `# Reasons

Every error, finding and waiting status carries one of these reasons. Test for one with
` + "`errors.Is(err, etcdutil.ReasonLocked)`" + `. [Writing a step](steps.md#errors) explains the classes.

This page is generated from the constants' doc comments by ` + "`go test ./internal/testing/repotest -update`" + `.
`

func TestReasons_AreDocumentedOnce(t *testing.T) {
	page, owners := reasonsHeader, map[string]string{}
	for _, pkg := range slices.Sorted(maps.Keys(listDependencies(t))) {
		files, _ := filepath.Glob(filepath.Join(root, pkg, "*.go"))
		rows := ""
		for _, file := range slices.DeleteFunc(files, func(f string) bool { return strings.HasSuffix(f, "_test.go") }) {
			parsed, err := parser.ParseFile(token.NewFileSet(), file, nil, parser.ParseComments)
			if err != nil {
				t.Fatal(err)
			}
			for spec, doc := range listReasons(parsed) {
				name, value := spec.Names[0].Name, strings.Trim(spec.Values[0].(*ast.BasicLit).Value, `"`)
				if owner, taken := owners[value]; taken || doc == "" {
					t.Errorf("%s.%s has no comment, or %s has its value too", pkg, name, owner)
				}
				owners[value] = pkg
				text := strings.Join(strings.Fields(strings.NewReplacer("[", "`", "]", "`").Replace(doc)), " ")
				text = strings.TrimPrefix(strings.TrimPrefix(text, name+" "), "means that ")
				if !strings.HasPrefix(text, "etcd") && !strings.HasPrefix(text, "k") && text != "" {
					text = strings.ToUpper(text[:1]) + text[1:]
				}
				rows += fmt.Sprintf("| `%s` | `%s` | %s |\n", value, name, text)
			}
		}
		if rows != "" {
			page += fmt.Sprintf("\n## %s\n\n| Reason | Constant | Meaning and remedy |\n|---|---|---|\n%s",
				strings.TrimPrefix(pkg, "./"), rows)
		}
	}
	path := filepath.Join(root, "docs", "reasons.md")
	if *update {
		if err := os.WriteFile(path, []byte(page), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	stored, err := os.ReadFile(path)
	if diff := cmp.Diff(page, string(stored)); err != nil || diff != "" {
		t.Errorf("docs/reasons.md is out of date; run go test ./internal/testing/repotest -update: %v\n%s", err, diff)
	}
}

// listReasons yields a file's exported Reason constants, with their comments.
func listReasons(file *ast.File) func(func(*ast.ValueSpec, string) bool) {
	return func(yield func(*ast.ValueSpec, string) bool) {
		for _, decl := range file.Decls {
			group, ok := decl.(*ast.GenDecl)
			if !ok || group.Tok != token.CONST {
				continue
			}
			for _, spec := range group.Specs {
				spec := spec.(*ast.ValueSpec)
				doc := spec.Doc
				if len(group.Specs) == 1 && doc == nil {
					doc = group.Doc
				}
				if strings.HasPrefix(spec.Names[0].Name, "Reason") && spec.Type != nil && !yield(spec, doc.Text()) {
					return
				}
			}
		}
	}
}

var (
	markdownLink    = regexp.MustCompile(`\]\(([^)#:]*)(?:#([^)]*))?\)`)
	markdownHeading = regexp.MustCompile(`(?m)^#+ (.*)$`)
	// anchorPunctuation matches the characters that GitHub removes from a heading to form its anchor.
	anchorPunctuation = regexp.MustCompile(`[^\w\- ]`)
	codeBlock         = regexp.MustCompile("(?ms)^ *```.*?^ *```")
)

// readProse returns a Markdown page without its code blocks.
func readProse(path string) string {
	return codeBlock.ReplaceAllString(string(testutil.Must(os.ReadFile(path))), "")
}

func listAnchors(path string) (anchors []string) {
	for _, heading := range markdownHeading.FindAllStringSubmatch(readProse(path), -1) {
		anchors = append(anchors, strings.ReplaceAll(anchorPunctuation.ReplaceAllString(strings.ToLower(heading[1]), ""), " ", "-"))
	}
	return anchors
}

func TestManual_LinksResolve(t *testing.T) {
	rootPages, _ := filepath.Glob(filepath.Join(root, "*.md"))
	manualPages, _ := filepath.Glob(filepath.Join(root, "docs", "*.md"))
	linked := map[string]bool{}
	for _, page := range slices.Concat(rootPages, manualPages) {
		for _, link := range markdownLink.FindAllStringSubmatch(readProse(page), -1) {
			target, anchor := page, link[2]
			if link[1] != "" {
				target = filepath.Join(filepath.Dir(page), link[1])
				linked[target] = true
			}
			if _, err := os.Stat(target); err != nil {
				t.Errorf("%s links to %s, which does not exist", page, link[1])
			} else if anchor != "" && !slices.Contains(listAnchors(target), anchor) {
				t.Errorf("%s links to %s#%s, but that page has no such heading", page, link[1], anchor)
			}
		}
	}
	for _, page := range manualPages {
		if !linked[page] {
			t.Errorf("no page links to %s", page)
		}
	}
}
