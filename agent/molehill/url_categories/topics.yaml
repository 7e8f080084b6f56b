# What a text model compares a site with. `other` is there for contrast: it keeps a news site from being called a job
# site only because nothing else is nearer. Name no site here.
job_search:
  - job search
  - jobs and careers
  - "job board: find jobs, vacancies and employment"
  - "job posting: responsibilities, required skills and experience, salary and benefits"
  - recruiters hiring candidates; upload your resume or CV and apply
file_sharing:
  - file sharing
  - upload and share files
  - online file storage and file hosting
  - send and transfer large files
  - leaks of secret and confidential documents
  - paste and share text anonymously
hacking_tools:
  - hacking tools
  - keylogger that records keystrokes
  - spyware to secretly monitor a computer
  - password cracker
  - exploits, malware and remote access trojans
other:
  - website
  - www.com
  - company home page
  - news and media
  - politics and government
  - business and finance
  - banking and payments
  - online shopping
  - deals and coupons
  - sports
  - music, films and television
  - games
  - travel, hotels and flights
  - weather
  - health and medicine
  - food and recipes
  - education and science
  - history and encyclopedia articles
  - religion and society
  - law and legal advice
  - trade unions and workers' rights
  - social network and blogs
  - dating
  - search engine and web portal
  - web mail and messaging
  - photos and videos
  - software and programming
  - software downloads and updates
  - antivirus and security products
  - web hosting and domains
  - advertising and analytics
  - office work, projects and teams
  - real estate and home
  - cars
  - parcel delivery
  - phones and internet providers
