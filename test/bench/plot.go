package main

import (
	"bytes"
	"fmt"
	"html"
)

// plot draws a bar for each path of the rows that have a goal in Gb/s.
func (all report) plot() []byte {
	const labelWidth, barWidth, lineHeight = 130, 420, 18
	var drawn []rowReport
	var fastest float64
	for _, r := range all.Rows {
		if len(r.Goals) > 0 && r.Goals[0].Metric == gbps && r.Goals[0].AtLeast > 0 {
			drawn = append(drawn, r)
			for _, p := range r.Paths {
				fastest = max(fastest, p.Medians[gbps])
			}
		}
	}
	var body bytes.Buffer
	y := lineHeight
	text := func(x float64, style, words string) {
		fmt.Fprintf(&body, "<text x=\"%.0f\" y=\"%d\" %s>%s</text>\n", x, y, style, html.EscapeString(words))
	}
	text(10, "", fmt.Sprintf("Gb/s on the software fabric, %d CPUs, medians of %d runs. No figure is from a real card.", all.CPUs, all.Runs))
	for _, r := range drawn {
		y += lineHeight * 3 / 2
		text(10, `font-weight="bold"`, r.Title)
		for i, p := range r.Paths {
			y += lineHeight
			name, fill, width := p.Name, "#9aa4af", barWidth*p.Medians[gbps]/fastest
			if i == 0 {
				name, fill = "ib-cni", "#1f6feb"
			}
			text(labelWidth-8, `text-anchor="end"`, name)
			fmt.Fprintf(&body, "<rect x=\"%d\" y=\"%d\" width=\"%.0f\" height=\"13\" fill=\"%s\"/>\n", labelWidth, y-11, width, fill)
			text(labelWidth+width+6, "", figure(p.Medians[gbps]))
		}
	}
	return fmt.Appendf(nil, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-family="sans-serif" font-size="12">
<rect width="100%%" height="100%%" fill="white"/>
%s</svg>
`, labelWidth+barWidth+60, y+lineHeight, &body)
}
