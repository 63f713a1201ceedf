"""The network that is checked: boxes with the code that platforms run, and edges to the hosts.

Start with `network`. `from_fpr` and `from_click` build one, and `platform` has the boxes that stand
for a platform's own work.
"""
