package compat

import (
	"fmt"
	"go/ast"
	"go/importer"
	"go/parser"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

const root = "../../.."

// predeclaredVariables are the names that a block may use without declaring them, and whose use is still type-checked.
// Any other undeclared name is assumed to be the reader's own.
const predeclaredVariables = `
var (
	ctx      context.Context
	err      error
	t        *testing.T
	pipeline upgrade.Pipeline
)
`

// checker type-checks pages against the compiled packages.
type checker struct {
	files    *token.FileSet
	importer types.Importer
	// paths holds the packages that a block may use without importing them, by name.
	paths map[string]string
}

func newChecker(t *testing.T) checker {
	cmd := exec.CommandContext(t.Context(), "go", "list", "-deps", "-export", "-f", "{{.ImportPath}}\t{{.Name}}\t{{.Export}}\t{{.Dir}}",
		"./...", "./datastore/archive/s3", "./internal/testing/e2e/lab", "k8s.io/apimachinery/pkg/api/meta")
	cmd.Dir, cmd.Stderr = root, os.Stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatal(err)
	}
	c := checker{files: token.NewFileSet(), paths: map[string]string{
		"meta": "k8s.io/apimachinery/pkg/api/meta", "metav1": "k8s.io/apimachinery/pkg/apis/meta/v1",
		"corev1": "k8s.io/api/core/v1", "kubernetes": "k8s.io/client-go/kubernetes", "ssh": "golang.org/x/crypto/ssh",
		"credentials": "github.com/minio/minio-go/v7/pkg/credentials",
		"fs":          "io/fs", "slog": "log/slog", "http": "net/http", "tls": "crypto/tls", "filepath": "path/filepath",
	}}
	exports := map[string]string{}
	for line := range strings.Lines(string(out)) {
		field := strings.Split(strings.TrimSuffix(line, "\n"), "\t")
		path, name := field[0], field[1]
		exports[path] = field[2]
		isProjectPackage := strings.HasPrefix(path, "github.com/quorate-go/quorate/")
		if isProjectPackage {
			_, _ = os.ReadDir(field[3]) // This invalidates the cached test result when the directory changes.
		}
		if path == name || isProjectPackage && (!strings.Contains(path, "/internal/") || name == "lab" || name == "testbin" ||
			name == "soak") {
			c.paths[name] = path
		}
	}
	c.importer = importer.ForCompiler(c.files, "gc", func(path string) (io.ReadCloser, error) { return os.Open(exports[path]) })
	return c
}

var (
	goBlock     = regexp.MustCompile("(?ms)^ *```go\n(.*?)^ *```")
	importLines = regexp.MustCompile(`(?m)^package main$|^import (\([^)]*\)|.*)`)
	declaration = regexp.MustCompile(`^(\s*//.*\n)*\s*(type|func) `)
	qualifier   = regexp.MustCompile(`(\w+)\.[A-Z]`)
	// A block is a fragment of a function, so these errors are expected.
	ignoredTypeErrors = regexp.MustCompile(`^(undefined: \w+$|too many return values|no new variables|declared and not used|".*" imported .*and not used|\w+ redeclared)`)
)

// buildProgram makes one file of a page's blocks. Each block of statements sees the variables of those before it.
func (c checker) buildProgram(name, page string) string {
	var imports, declarations, statements, closingBraces strings.Builder
	for _, match := range goBlock.FindAllStringSubmatchIndex(page, -1) {
		position := fmt.Sprintf("\n//line %s:%d\n", name, 1+strings.Count(page[:match[2]], "\n"))
		block := importLines.ReplaceAllStringFunc(page[match[2]:match[3]], func(text string) string {
			if text != "package main" {
				imports.WriteString(position + text + "\n")
			}
			return strings.Repeat("\n", strings.Count(text, "\n"))
		})
		if declaration.MatchString(block) {
			declarations.WriteString(position + block)
		} else {
			statements.WriteString("{" + position + block)
			closingBraces.WriteString("}")
		}
	}
	body := predeclaredVariables + declarations.String() + "\nfunc _() {" + statements.String() + closingBraces.String() + "}"
	for _, m := range qualifier.FindAllStringSubmatch(body, -1) {
		if path := c.paths[m[1]]; path != "" && !strings.Contains(imports.String(), `"`+path+`"`) {
			fmt.Fprintf(&imports, "import %s %q\n", m[1], path)
		}
	}
	return "package page\n" + imports.String() + body
}

func (c checker) checkPage(name, page string) (typeErrors []string) {
	file, err := parser.ParseFile(c.files, "page.go", c.buildProgram(name, page), 0)
	if err != nil {
		return []string{err.Error()}
	}
	info := &types.Info{Types: map[ast.Expr]types.TypeAndValue{}}
	config := types.Config{Importer: c.importer, Error: func(err error) {
		if _, message, _ := strings.Cut(err.Error(), ": "); !ignoredTypeErrors.MatchString(message) {
			typeErrors = append(typeErrors, err.Error())
		}
	}}
	_, _ = config.Check("page", c.files, []*ast.File{file}, info)
	// go/types does not count the arguments of a call that has an undeclared one.
	ast.Inspect(file, func(n ast.Node) bool {
		call, ok := n.(*ast.CallExpr)
		if !ok || info.Types[call.Fun].IsBuiltin() {
			return true
		}
		if f, ok := info.Types[call.Fun].Type.(*types.Signature); ok && !info.Types[call.Fun].IsType() {
			if got, expected := len(call.Args), f.Params().Len(); got != expected && (!f.Variadic() || got < expected-1) {
				typeErrors = append(typeErrors, fmt.Sprintf("%s: %s takes %d arguments", c.files.Position(call.Pos()),
					types.ExprString(call.Fun), expected))
			}
		}
		return true
	})
	return typeErrors
}

func TestManual_GoBlocksCompile(t *testing.T) {
	c := newChecker(t)
	t.Run("current pages compile", func(t *testing.T) {
		pages, _ := filepath.Glob(filepath.Join(root, "docs", "*.md"))
		for _, path := range append(pages, filepath.Join(root, "README.md")) {
			page, err := os.ReadFile(path)
			if err != nil {
				t.Fatal(err)
			}
			for _, typeError := range c.checkPage(filepath.Base(path), string(page)) {
				t.Error(typeError)
			}
		}
	})
	t.Run("outdated code is reported", func(t *testing.T) {
		for _, block := range []string{
			"upgrade.Walk(ctx)",
			"return upgrade.Pipeline{Title: mine}",
			"return upgrade.Pipeline{Name: 1, Steps: mine}",
			"host.ReadFile(ctx, mine, other)",
			"f, err := host.ReadFile(ctx, mine, other, 1)\nf.Close()",
			"a, b := upgrade.Run(ctx, mine)",
			"pipeline.Tock(ctx)",
			`import "github.com/quorate-go/quorate/sshhost"`,
			"upgrade.Run(ctx, ...)",
		} {
			if len(c.checkPage("stale.md", "```go\n"+block+"\n```\n")) == 0 {
				t.Errorf("expected a type error in:\n%s", block)
			}
		}
	})
}
