// Package docs checks the links in the manual, and the references to it from the code.
package docs

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"
)

var repository = os.DirFS("../..")

var (
	codeBlock = regexp.MustCompile("(?s)```.*?```")
	heading   = regexp.MustCompile(`(?m)^#+ (.+)$`)
	link      = regexp.MustCompile(`\]\(([^)\s]+)\)`)
	reference = regexp.MustCompile(`\bdocs/[\w-]+\.md(#[\w-]+)?`)
	// notInAnchor matches what GitHub leaves out when it turns a heading into an anchor.
	notInAnchor = regexp.MustCompile(`[^\w -]`)
)

func read(t *testing.T, file string) string {
	t.Helper()
	text, err := fs.ReadFile(repository, file)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

// prose returns a page without its code blocks, where a comment would look like a heading.
func prose(t *testing.T, page string) string {
	return codeBlock.ReplaceAllString(read(t, page), "")
}

func pages(t *testing.T) []string {
	found, err := fs.Glob(repository, "docs/*.md")
	if err != nil || len(found) == 0 {
		t.Fatalf("found no pages: %v", err)
	}
	return found
}

func anchors(t *testing.T, page string) []string {
	var found []string
	for _, match := range heading.FindAllStringSubmatch(prose(t, page), -1) {
		words := notInAnchor.ReplaceAllString(strings.ToLower(match[1]), "")
		found = append(found, strings.ReplaceAll(words, " ", "-"))
	}
	return found
}

// targets returns where a page's relative links lead, as paths from the top of the repository.
func targets(t *testing.T, page string) []string {
	var found []string
	for _, match := range link.FindAllStringSubmatch(prose(t, page), -1) {
		target := match[1]
		switch {
		case strings.Contains(target, "://"):
		case strings.HasPrefix(target, "#"):
			found = append(found, page+target)
		default:
			found = append(found, path.Join(path.Dir(page), target))
		}
	}
	return found
}

// resolve checks that a file exists, and has the heading that follows a "#".
func resolve(t *testing.T, target string) error {
	file, anchor, hasAnchor := strings.Cut(target, "#")
	if _, err := fs.Stat(repository, file); err != nil {
		return errors.New("there is no such file")
	}
	if hasAnchor && !slices.Contains(anchors(t, file), anchor) {
		return fmt.Errorf("that page has only the anchors %v", anchors(t, file))
	}
	return nil
}

func TestLinksResolve(t *testing.T) {
	for _, page := range append(pages(t), "README.md") {
		for _, target := range targets(t, page) {
			if err := resolve(t, target); err != nil {
				t.Errorf("%s links to %s, but %v", page, target, err)
			}
		}
	}
}

func TestReadmeLinksToEveryPage(t *testing.T) {
	linked := map[string]bool{}
	for _, target := range targets(t, "README.md") {
		file, _, _ := strings.Cut(target, "#")
		linked[file] = true
	}
	for _, page := range pages(t) {
		if !linked[page] {
			t.Errorf("README.md has no link to %s", page)
		}
	}
}

func TestReferencesFromTheCodeResolve(t *testing.T) {
	files := []string{"Makefile", "Dockerfile", ".golangci.yml"}
	collect := func(file string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() {
			files = append(files, file)
		}
		return err
	}
	for _, dir := range []string{".ci", ".github", "cmd", "deploy", "flows", "ovs", "pkg", "test"} {
		if err := fs.WalkDir(repository, dir, collect); err != nil {
			t.Fatal(err)
		}
	}

	checked := 0
	for _, file := range files {
		for _, target := range reference.FindAllString(read(t, file), -1) {
			checked++
			if err := resolve(t, target); err != nil {
				t.Errorf("%s refers to %s, but %v", file, target, err)
			}
		}
	}
	if checked == 0 {
		t.Error("found no reference to check")
	}
}
